# A scene as people type it, with each type in space and most of their keys.
version: 1
image: {size: 96x64, background: "#102030"}
camera:
  look_at: [0, 0, 0]
  up: y
  fov: 40
  near: 0.1
  far: 12
  keyframes:
    - {time: 0, position: [0.5, 1, 5]}
    - {time: 2, position: [3, 1, 3], fov: 50}
objects:
  dust: &dust
    type: gaussians3d
    random: {count: 0.1k, seed: 3}
    opacities: 0.4
    transform: {scale: 0.7, rotate: [10, 20, 30], translate: [-1.6, 0.6, 0]}
  more dust: {<<: *dust, up: -z, transform: {scale: 0.5, translate: [1.8, 1, 0]}}
  leaves:
    type: gaussians3d
    means: [[0, 1, 0], [0.4, 1.2, 0.3]]
    quats: [1, 0.3, 0, 0.5]
    scales: [[0.4, 0.1, 5e-2]]
    colors: [seagreen, [0.9, 0.8, 0.1]]
    harmonics: [[[0.2, 0, 0], [0, 0.3, 0], [0, 0, 0.4]]]
    antialiased: true
  smoke:
    type: mvp
    positions: [[-1.5, -0.8, 0], [-0.8, -0.9, 0.2]]
    scales: [0.6, 0.4]
    template: [noise, ball]
    resolution: 12
    seed: 2
    shadow: 0.4
    colors: [white, orange]
    densities: 0.6
    step: 0.02
  balls:
    type: spheres
    positions: [[0, 0, 0], [0.7, -0.3, 0.3]]
    radii: [0.5, 0.3]
    colors: [tomato, "#3080ff"]
    opacities: 0.9
    gamma: 0.3
    light: {direction: [1, 2, 2], ambient: 0.2}
  cloud:
    type: points
    random: {count: 60, seed: 1}
    max_count: 20
    radius: 3px
    colors: height
    shading: flat
    points_per_pixel: 12
    transform: {scale: 0.5, translate: [1.7, -0.8, 0]}
fit:
  target: scene.png
  optimize: [objects.balls.positions, "*.balls.colors"]
  loss: {l1: 0.8, ssim: 0.2}
  steps: 3
  seed: 1
test: {max_error: 2, max_changed: 0.001}
