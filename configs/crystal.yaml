# All four 3D types: spheres in the smoke of MVP, beside a shell of points, among Gaussian sparks.
image: {size: [480, 300], background: "#0d0a20"}
camera: {position: [0, 1.1, 6.4], look_at: [0, 0.1, 0], fov: 26}
objects:
  shell:
    type: points
    file: ../assets/shell.ply
    colors: "#ffd2ae"
    shading: lambert
    transform: {scale: 0.85, rotate: [0, -10, -68], translate: [-0.95, -0.15, 0]}
  orbs:
    type: spheres
    positions: [[0.95, 0.3, 0.1], [0.1, -0.6, 0.8], [1.8, -0.5, 0.3], [1.65, 0.95, -0.4]]
    radii: [0.45, 0.17, 0.2, 0.13]
    colors: [gold, ivory, lightcyan, pink]
  smoke:
    type: mvp
    template: noise
    seed: 6
    positions: [[0.9, -0.1, 0.4], [1.5, 0.4, -0.4], [-0.2, -0.7, 0.2], [-1.4, -0.75, -0.1], [0.3, 0.7, -0.7]]
    scales: [[1.2, 0.75, 1], 0.95, [1.2, 0.5, 0.9], [1.1, 0.5, 0.9], [1, 0.7, 0.7]]
    colors: ["#c06cff", "#ff6fb0", "#5f8cff", "#3fd8e0", "#7a5cff"]
    densities: 0.55
  sparks:
    type: gaussians3d
    random: {count: 160, seed: 2}
    scales: 0.005
    colors: "#fff3c4"
    transform: {scale: 2.4}
# A pixel on a sphere's silhouette may fall on either side by device.
test: {max_error: 255, max_changed: 0.001}
