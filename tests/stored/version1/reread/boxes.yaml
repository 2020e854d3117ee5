image:
  size: [16, 12]
objects:
  a:
    type: mvp
    positions:
    - [-0.8, 0, 0]
    scales:
    - [0.7, 0.7, 0.7]
    colors:
    - [1, 1, 1]
  b:
    type: mvp
    positions:
    - [0.8, 0, 0]
    scales:
    - [0.7, 0.7, 0.7]
    colors:
    - [1, 1, 1]
camera:
  position: [0, 0, 4]
  look_at: [0, 0, 0]
fit:
  target: boxes.png
  optimize: [objects.a.colors, objects.b.colors]
