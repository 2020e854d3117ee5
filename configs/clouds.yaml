# Volumetric primitives by name: clouds of seeded noise, a soft ball for the sun, and solid boxes for a kite.
image: {size: [480, 300], background: "#3f7fc9"}
camera: {position: [0, 0.6, 7], look_at: [0, 0.1, 0], fov: 28}
objects:
  clouds:
    type: mvp
    template: noise
    seed: 2
    shadow: 0.42
    positions:
      - [-2.0, -1.15, 0]
      - [-1.0, -0.85, -0.4]
      - [0.1, -1.25, 0.4]
      - [1.2, -1.0, -0.2]
      - [2.2, -1.2, 0.3]
      - [2.1, 0.55, -0.8]
      - [-2.3, 1.1, -1.5]
    scales: [[1.3, 0.9, 0.9], 1.2, [1.3, 0.8, 0.9], [1.2, 1, 1], [1.1, 0.8, 0.8], [1.2, 0.5, 0.6], [1.1, 0.45, 0.6]]
    colors: [1.04, 1.03, 1.06]
  sun: {type: mvp, positions: [[1.7, 1.05, -2], [1.7, 1.05, -2]], scales: [0.5, 1.1], densities: [8, 0.45], colors: "#fff0a8"}
  kite:
    type: mvp
    template: box
    positions: [[0, 0.42, 0], [0, -0.42, 0], [0.24, 0, 0.24], [-0.24, 0, 0.24], [0.24, 0, -0.24], [-0.24, 0, -0.24]]
    scales: [[0.27, 0.18, 0.27], [0.27, 0.18, 0.27], [0.02, 0.4, 0.02], [0.02, 0.4, 0.02], [0.02, 0.4, 0.02], [0.02, 0.4, 0.02]]
    colors: [tomato, gold, ivory, ivory, ivory, ivory]
    transform: {rotate: [25, 30, -25], translate: [-0.45, 0.7, 1]}
