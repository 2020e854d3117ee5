# Caffeine, in ångströms, at 0.6 of each atom's van der Waals radius. The four elements have the same
# settings, so they are rendered in one call. Try `renderkit render configs/caffeine.yaml --orbit 6`.
image: {size: [480, 300], background: "#eef1f5"}
camera: {position: [-7, -9.5, 21], look_at: [0.4, -0.05, 0], fov: 20.5}
objects:
  carbon: &atoms
    type: spheres
    light: {ambient: 0.4}
    radius: 1.02
    colors: "#5b6472"
    positions: [[0.86, 0.26, 0], [0.39, -1.03, 0], [0.03, 1.42, 0], [-1.91, -0.25, 0], [2.5, -1.2, 0],
                [-1.43, -2.7, 0], [3.19, 1.21, 0], [-2.3, 2.19, 0]]
  nitrogen:
    <<: *atoms
    radius: 0.93
    colors: "#3d7bff"
    positions: [[-0.97, -1.31, 0], [2.22, 0.14, 0], [-1.35, 1.08, 0], [1.41, -1.94, 0]]
  oxygen:
    <<: *atoms
    radius: 0.91
    colors: "#ff4538"
    positions: [[0.47, 2.57, 0], [-3.13, -0.44, 0]]
  hydrogen:
    <<: *atoms
    radius: 0.72
    colors: white
    positions: [[3.52, -1.58, 0], [-1.05, -3.2, -0.89], [-2.52, -2.76, 0], [-1.04, -3.2, 0.9], [4.2, 0.78, 0],
                [3.05, 1.81, -0.9], [3.05, 1.81, 0.9], [-1.81, 3.17, 0], [-2.93, 2.1, 0.89], [-2.93, 2.1, -0.88]]
# A pixel on a sphere's silhouette may fall on either side by device.
test: {max_error: 255, max_changed: 0.0005}
