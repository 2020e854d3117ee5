version: 1
image:
  size: [32, 24]
  background: [0.0]
camera:
  position: [-0.2442248409207792, 0.7495692433209952, 0.6500780131621625]
  look_at: [0.0, 0.0, 0.0]
  fov: 39.96621304379996
  model: pinhole
  up: [0.0, 1.0, 0.0]
  near: 0.02
objects:
  capture:
    type: gaussians3d
    up: y
    transform:
      scale: 1.0
      rotate: [0.0, 0.0, 0.0]
      translate: [0.0, 0.0, 0.0]
    antialiased: false
    file: model.safetensors
