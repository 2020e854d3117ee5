# The camera finds where the image of shell.yaml was taken from: [-0.1, 0.7, 5.2], and upright.
# Try `renderkit fit configs/find_camera.yaml --timelapse`.
image: {size: [480, 300], background: "#101826"}
camera: {position: [1.9, 1.9, 5.4], look_at: [0.1, -0.1, 0], up: [0.2, 1, 0], fov: 26}
objects:
  shell:
    type: points
    file: ../assets/shell.ply
    transform: {rotate: [0, 0, -75]}
fit:
  target: ../assets/golden/shell.png
  optimize: camera.pose
  steps: 150
# Rounding may swap two discs of nearly one depth.
test: {max_error: 255, max_changed: 0.0002}
