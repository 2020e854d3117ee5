image:
  size: [16, 12]
objects:
  a: {type: gaussians3d, file: axes.spz}
camera:
  position: [0, 0, 4]
  look_at: [0, 0, 0]
fit:
  target: axes.png
  optimize: [objects.a.colors]
