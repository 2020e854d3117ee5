# A cloud of bare positions: a ribbed tube along a logarithmic helix. Its radii and normals come from each
# point's neighbours, and its colours from the height along its own y.
image: {size: [480, 300], background: "#101826"}
camera: {position: [-0.1, 0.7, 5.2], look_at: [-0.1, -0.22, 0], fov: 26}
objects:
  shell:
    type: points
    file: ../assets/shell.ply
    transform: {rotate: [0, 0, -75]}
# Rounding may swap two discs of nearly one depth.
test: {max_error: 255, max_changed: 0.0002}
