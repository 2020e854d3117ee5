image:
  size: [16, 12]
objects:
  a: {type: gaussians3d, file: prophoto.safetensors}
  b: {type: gaussians3d, file: marked.ply}
camera:
  position: [0, 0, 4]
  look_at: [0, 0, 0]
fit:
  target: profiles.png
  optimize: [objects.a.colors, objects.b.colors]
