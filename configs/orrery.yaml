# Objects that move: `renderkit render configs/orrery.yaml -o orrery.mp4`, or one moment with `--at 2.5`.
# A planet lies off its object's origin, so turning the object by whole turns carries it round its orbit.
image:
  size: [480, 300]
  keyframes: [{time: 0, background: "#1b1642"}, {time: 3, background: "#040614"}, {time: 6, background: "#1b1642"}]
camera: {position: [0, 3.1, 7.4], look_at: [0, -0.2, 0], fov: 29}
objects:
  stars:
    type: points
    random: {count: 600, seed: 3}
    radius: 1.1px
    colors: lavender
    transform: {scale: 14, translate: [0, -7, -17]}
    keyframes: [{time: 0, opacities: 0.3}, {time: 3, opacities: 1}, {time: 6, opacities: 0.3}]
  sun:
    type: gaussians3d
    means: [[0, 0, 0.02], [0, 0, 0.01], [0, 0, 0], [0, 0, -0.01], [0, 0, -0.02]]
    scales: [0.12, 0.16, 0.2, 0.3, 0.6]
    opacities: [1, 1, 1, 0.7, 0.3]
    keyframes:
      - {time: 0, colors: [white, ivory, gold, darkorange, crimson]}
      - {time: 3, colors: [white, lightyellow, orange, orangered, deeppink], transform: {scale: 1.3}}
      - {time: 6, colors: [white, ivory, gold, darkorange, crimson], transform: {scale: 1}}
  orbit1: &ring
    type: gaussians3d
    means: [[0, 0, 1], [0.259, 0, 0.966], [0.5, 0, 0.866], [0.707, 0, 0.707], [0.866, 0, 0.5], [0.966, 0, 0.259],
            [1, 0, 0], [0.966, 0, -0.259], [0.866, 0, -0.5], [0.707, 0, -0.707], [0.5, 0, -0.866], [0.259, 0, -0.966],
            [0, 0, -1], [-0.259, 0, -0.966], [-0.5, 0, -0.866], [-0.707, 0, -0.707], [-0.866, 0, -0.5],
            [-0.966, 0, -0.259], [-1, 0, 0], [-0.966, 0, 0.259], [-0.866, 0, 0.5], [-0.707, 0, 0.707],
            [-0.5, 0, 0.866], [-0.259, 0, 0.966]]
    quats: [[1, 0, 0, 0], [0.991, 0, 0.131, 0], [0.966, 0, 0.259, 0], [0.924, 0, 0.383, 0], [0.866, 0, 0.5, 0],
            [0.793, 0, 0.609, 0], [0.707, 0, 0.707, 0], [0.609, 0, 0.793, 0], [0.5, 0, 0.866, 0],
            [0.383, 0, 0.924, 0], [0.259, 0, 0.966, 0], [0.131, 0, 0.991, 0], [0, 0, 1, 0], [-0.131, 0, 0.991, 0],
            [-0.259, 0, 0.966, 0], [-0.383, 0, 0.924, 0], [-0.5, 0, 0.866, 0], [-0.609, 0, 0.793, 0],
            [-0.707, 0, 0.707, 0], [-0.793, 0, 0.609, 0], [-0.866, 0, 0.5, 0], [-0.924, 0, 0.383, 0],
            [-0.966, 0, 0.259, 0], [-0.991, 0, 0.131, 0]]
    scales: [[0.11, 0.003, 0.003]]
    opacities: 0.3
    colors: lightsteelblue
  orbit2: {<<: *ring, scales: [[0.11, 0.002, 0.002]], transform: {scale: 1.7}}
  orbit3: {<<: *ring, scales: [[0.11, 0.001, 0.001]], transform: {scale: 2.6}}
  mars:
    type: spheres
    positions: [-0.8, 0, 0.6]
    radii: 0.12
    colors: coral
    keyframes: [{time: 0}, {time: 6, transform: {rotate: [0, 1080, 0]}}]
  earth:
    type: spheres
    positions: [[-1.36, 0, -1.02], [-1.68, 0.12, -0.95]]
    radii: [0.2, 0.06]
    colors: [dodgerblue, gainsboro]
    keyframes: [{time: 0}, {time: 6, transform: {rotate: [0, 720, 0]}}]
  saturn:
    type: spheres
    positions: [1.56, 0, 2.08]
    radii: 0.25
    colors: burlywood
    keyframes: &year [{time: 0}, {time: 6, transform: {rotate: [0, 360, 0]}}]
  rings:
    <<: *ring
    means: [[1.56, 0, 2.52], [1.674, 0, 2.505], [1.78, 0, 2.461], [1.871, 0, 2.391], [1.941, 0, 2.3],
            [1.985, 0, 2.194], [2, 0, 2.08], [1.985, 0, 1.966], [1.941, 0, 1.86], [1.871, 0, 1.769], [1.78, 0, 1.699],
            [1.674, 0, 1.655], [1.56, 0, 1.64], [1.446, 0, 1.655], [1.34, 0, 1.699], [1.249, 0, 1.769],
            [1.179, 0, 1.86], [1.135, 0, 1.966], [1.12, 0, 2.08], [1.135, 0, 2.194], [1.179, 0, 2.3],
            [1.249, 0, 2.391], [1.34, 0, 2.461], [1.446, 0, 2.505]]
    scales: [[0.07, 0.003, 0.03]]
    opacities: 0.8
    colors: wheat
    keyframes: *year
  comet:
    type: gaussians3d
    means: [[0, 0, 0], [-0.12, 0, 0], [-0.45, 0, 0]]
    scales: [0.03, [0.12, 0.025, 0.025], [0.35, 0.04, 0.04]]
    colors: [white, paleturquoise, deepskyblue]
    keyframes:
      - {time: 0, opacities: 0, transform: {translate: [-4, 0.1, -2], rotate: [0, 0, 20]}}
      - {time: 3, opacities: [1, 0.9, 0.6], transform: {translate: [0.6, 0.9, -2], rotate: [0, 0, 0]}}
      - {time: 6, opacities: 0, transform: {translate: [4.5, 0.1, -2], rotate: [0, 0, -20]}}
# A pixel on a sphere's silhouette may fall on either side by device.
test: {max_error: 255, max_changed: 0.001}
