# A grey image, made on a canvas four times its size. Downscaling filters the stars, so none flickers out.
image: {size: [320, 200]}
objects:
  galaxy:
    type: gaussians2d
    size: [1280, 800]
    means: [[700, 380], [700, 380], [700, 380]]
    scales: [[260, 60], [110, 42], [24, 18]]
    angles: -24
    colors: [[0.25], [0.35], [0.5]]
    cutoff: 5
    opaque: true
  stars:
    type: gaussians2d
    size: [1280, 800]
    random: {count: 900, seed: 7}
    scales: 1.2
    colors: [[2.5]]
    alphas: 0
