# The smallest useful scene: a few Gaussians typed by hand. Where they overlap, their colours add.
image: {size: [320, 200]}
objects:
  lights:
    type: gaussians2d
    means: [[160, 72], [130, 122], [190, 122]]
    scales: 26
    colors: [red, lime, "#2040ff"]
  glints:
    type: gaussians2d
    means: [[44, 44], [44, 44], [282, 160], [282, 160]]
    scales: [[13, 0.8], [13, 0.8], [8, 0.6], [8, 0.6]]
    angles: [15, 105, 45, 135]
