# A spiral of solid spheres. find_marbles.yaml recovers them from this scene's image.
image: {size: [320, 200], background: "#141b2d"}
camera: {position: [0, 0, 6], look_at: [0, 0, 0], fov: 28}
objects:
  marbles:
    type: spheres
    light: {ambient: 0.4}
    positions: [[-1.35, 0.1, 0], [-0.35, 0.72, -0.4], [0.75, 0.75, 0.1], [1.55, 0.1, -0.2],
                [1.15, -0.7, 0.3], [0.3, -0.85, 0], [-0.25, -0.35, 0.5]]
    radii: [0.72, 0.58, 0.48, 0.42, 0.35, 0.3, 0.25]
    colors: ["#ff5a5f", "#ff9f43", "#ffe066", "#5fd38d", "#3ec7e0", "#5b8cff", "#c77dff"]
# A pixel on a sphere's silhouette may fall on either side by device.
test: {max_error: 255, max_changed: 0.0005}
