version: 1
image:
  size: [32, 20]
  background: [0.3372461497783661, 0.3591812252998352, 0.3373747169971466]
camera:
  position: [-0.9099067923819238, 2.0319056691597264, 5.8091374507757205]
  look_at: [-0.006232224840300837, 0.18115015058673944, -0.05810169578243407]
  fov: 26.65913667559457
  model: pinhole
  up: [-0.07407500653239764, 0.9972060407471025, -0.00964394653206969]
  near: 0.014157687826687231
objects:
  a:
    type: gaussians3d
    up: y
    transform:
      scale: 1.0
      rotate: [0.0, 0.0, 0.0]
      translate: [0.0, 0.0, 0.0]
    antialiased: false
    file: model.safetensors
  b:
    type: points
    up: y
    transform:
      scale: 0.8670735257944817
      rotate: [4.71131944494266, -6.61653303390699, -5.161111228958902]
      translate: [0.009786983865976059, 0.0854998727736376, -0.1708368865180386]
    origin: [0.0, 0.0, 0.0]
    radius_units: world
    shading: flat
    light:
      direction: null
      ambient: 0.3
    points_per_pixel: 8
    file: model.safetensors
