# Points, spheres and Gaussians together: the mist attenuates the shell and the pearls that lie within it, and is
# hidden where it passes behind them.
image: {size: [480, 300], background: "#071c2c"}
camera: {position: [0.1, 1.3, 6.2], look_at: [0.1, -0.1, 0], fov: 26}
objects:
  shell:
    type: points
    file: ../assets/shell.ply
    colors: "#ffc9a0"
    shading: lambert
    transform: {rotate: [0, -10, -68], translate: [0.45, 0.25, -0.4]}
  pearls:
    type: spheres
    positions: [[-0.35, -0.4, 0.15], [-1.2, -0.62, 0.7], [0.55, -0.6, 0.9], [1.4, -0.55, 0.1], [-1.55, -0.3, -1.2]]
    radii: [0.27, 0.2, 0.23, 0.17, 0.22]
    colors: [ivory, pink, lavender, gold, lightcyan]
  mist:
    type: gaussians3d
    random: {count: 60, seed: 3}
    quats: [1, 0, 0, 0]
    scales: [[0.25, 0.03, 0.12]]
    opacities: 0.16
    colors: "#4fd6d0"
    transform: {scale: 1.9, translate: [0, -0.5, 0]}
# A pixel on a sphere's silhouette may fall on either side by device.
test: {max_error: 255, max_changed: 0.0002}
