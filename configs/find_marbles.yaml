# Grey spheres find the positions and colours that they have in marbles.yaml, from its image alone. Their radii
# are known, which tells their depths. Try `renderkit fit configs/find_marbles.yaml --timelapse`.
image: {size: [320, 200], background: "#141b2d"}
camera: {position: [0, 0, 6], look_at: [0, 0, 0], fov: 28}
objects:
  marbles:
    type: spheres
    light: {ambient: 0.4}
    positions: [[-1.6, -0.3, 0], [-0.7, 0.85, 0], [0.45, 0.85, 0], [1.4, 0.4, 0],
                [1.4, -0.55, 0], [0.55, -0.8, 0], [-0.15, -0.55, 0]]
    radii: [0.72, 0.58, 0.48, 0.42, 0.35, 0.3, 0.25]
    colors: silver
fit:
  target: ../assets/golden/marbles.png
  optimize: [objects.marbles.positions, objects.marbles.colors]
  steps: 200
# A pixel on a sphere's silhouette may fall on either side by device.
test: {max_error: 255, max_changed: 0.0005}
