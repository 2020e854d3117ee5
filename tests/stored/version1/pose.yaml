image: {background: [0.3, 0.3, 0.3]}
camera: {position: [0.3, 0.2, 4], look_at: [0, 0, 0], fov: 40}
objects:
  a: {type: gaussians3d, random: {count: 12, seed: 1}}
  b: {type: points, random: {count: 6, seed: 2}}
fit: {target: target.png, steps: 100, optimize: [objects.a, objects.b.colors, objects.b.transform, camera, image.background]}
