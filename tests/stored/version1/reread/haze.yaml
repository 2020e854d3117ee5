image:
  size: [16, 12]
objects:
  a:
    type: gaussians3d
    means:
    - [0, 0, 0]
    - [0.5, 0.3, 0]
    - [3, 0, 0]
    scales: [0.3, 0.3, 0.5]
    opacities: [1, 1, 0.005]
fit:
  target: haze.png
  optimize: [objects.a.colors]
