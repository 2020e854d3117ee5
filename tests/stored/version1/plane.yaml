# The same for the types in the picture's plane.
version: 1
image: {size: [64, 48], background: transparent}
objects:
  ground: {type: hashgrid, random: {count: 500, seed: 1}, levels: 4, base_resolution: 3, growth: 1.5}
  dots:
    type: gaussians2d
    size: [32, 24]
    means: [[10, 12], [22, 10]]
    scales: [[5, 2], 3]
    angles: [30, 0]
    colors: [gold, [0.1, 0.2, 0.6]]
    alphas: [1, 0.7]
    cutoff: 4
