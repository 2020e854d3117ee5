version: 1
image:
  size: [32, 20]
  background: transparent
objects:
  picture:
    type: gaussians2d
    size: [32, 20]
    opaque: false
    cutoff: 3.3290429691304455
    min_sigma: 0.42
    file: model.safetensors
