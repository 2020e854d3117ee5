# Needle-shaped 3D Gaussians. Try `renderkit render configs/dandelion.yaml --orbit 6`.
image: {size: [480, 300], background: "#0c2a3f"}
camera: {position: [0.9, 0.1, 4.6], look_at: [0.9, -0.1, 0], fov: 34}
objects:
  stalks:
    type: gaussians3d
    antialiased: true
    random: {count: 260, seed: 1}     # only the rotations are kept
    means: [0, 0, 0]
    scales: [[0.36, 0.003, 0.003]]
    opacities: 0.8
    colors: "#f3e6c4"
  down:
    type: gaussians3d
    antialiased: true
    random: {count: 7k, seed: 2}
    scales: [[0.05, 0.0012, 0.0012]]
    opacities: 0.7
    colors: white
  stem:
    type: gaussians3d
    antialiased: true
    means: [[0, 0, 0.3], [-0.02, -0.5, 0], [-0.08, -1, 0], [-0.18, -1.5, 0], [-0.32, -2, 0]]
    quats: [[1, 0, 0, 0], [1, 0, 0, -0.04], [1, 0, 0, -0.08], [1, 0, 0, -0.12], [1, 0, 0, -0.16]]
    scales: [0.09, &piece [0.016, 0.3, 0.016], *piece, *piece, *piece]
    colors: ["#8a5a24", "#7fa842", "#6f9c3a", "#5d8c34", "#4c7a2e"]
  seed1: &seed
    type: gaussians3d
    antialiased: true
    means: [[0, -0.36, 0], [0, -0.16, 0], &hub [0, 0, 0], *hub, *hub, *hub, *hub, *hub, *hub, *hub]
    quats: [[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 0], [1, 0, 0.2, 0], [1, 0, 0.41, 0], [1, 0, 0.67, 0],
            [1, 0, 1, 0], [0.67, 0, 1, 0], [0.41, 0, 1, 0], [0.2, 0, 1, 0]]
    scales: [[0.04, 0.009, 0.009], &hair [0.1, 0.003, 0.003], *hair, *hair, *hair, *hair, *hair, *hair, *hair, *hair]
    colors: ["#c98a3c", "#f3e6c4", white, white, white, white, white, white, white, white]
    transform: {rotate: [30, 0, -40], translate: [1.45, 0.25, 0.3]}
  seed2: {<<: *seed, transform: {rotate: [35, 20, -25], translate: [1.95, 0.7, 0.6]}}
  seed3: {<<: *seed, transform: {rotate: [45, 0, -40], translate: [2.3, -0.15, 1]}}
  seed4: {<<: *seed, transform: {scale: 0.8, rotate: [40, 0, -15], translate: [3.1, 0.9, -1]}}
