image:
  size: [16, 12]
objects:
  a: {type: points, file: cloud.ply}
camera:
  position: [0, 0, 4]
  look_at: [0, 0, 0]
fit:
  target: cloud.png
  optimize: [objects.a.colors]
