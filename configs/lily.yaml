# One petal, instanced many times by `transform`. The copies are rendered in one call, so they interleave exactly.
# A still image shows the first keyframe; `renderkit render configs/lily.yaml -o lily.mp4` flies through them all.
image: {size: [480, 300], background: "#06202b"}
camera:
  fov: 28
  look_at: [0, 0.2, 0]
  keyframes:
    - {time: 0, position: [0.7, 2, 2.9]}
    - {time: 2, position: [3.2, 1, 0.8]}
    - {time: 5, position: [0.6, 3, -0.6], fov: 45}
objects:
  outer1: &petal
    type: gaussians3d
    means: [[-0.13, 0.07, 0.25], [-0.06, 0.03, 0.25], [0, 0.02, 0.25], [0.06, 0.03, 0.25], [0.13, 0.07, 0.25],
            [-0.18, 0.12, 0.42], [-0.09, 0.07, 0.42], [0, 0.05, 0.42], [0.09, 0.07, 0.42], [0.18, 0.12, 0.42],
            [-0.2, 0.17, 0.58], [-0.1, 0.12, 0.58], [0, 0.1, 0.58], [0.1, 0.12, 0.58], [0.2, 0.17, 0.58],
            [-0.17, 0.21, 0.73], [-0.08, 0.17, 0.73], [0, 0.16, 0.73], [0.08, 0.17, 0.73], [0.17, 0.21, 0.73],
            [-0.1, 0.25, 0.87], [0, 0.23, 0.87], [0.1, 0.25, 0.87]]
    quats: [[1, -0.14, -0.21, 0], [1, -0.09, -0.11, 0], [1, -0.07, 0, 0], [1, -0.09, 0.11, 0], [1, -0.14, 0.21, 0],
            [1, -0.15, -0.11, 0], [1, -0.13, -0.06, 0], [1, -0.12, 0, 0], [1, -0.13, 0.06, 0], [1, -0.15, 0.11, 0],
            [1, -0.14, 0.03, 0], [1, -0.16, 0.02, 0], [1, -0.17, 0, 0], [1, -0.16, -0.02, 0], [1, -0.14, -0.03, 0],
            [1, -0.14, 0.17, 0], [1, -0.19, 0.09, 0], [1, -0.21, 0, 0], [1, -0.19, -0.09, 0], [1, -0.14, -0.17, 0],
            [1, -0.14, 0.28, 0], [1, -0.25, 0, 0], [1, -0.14, -0.28, 0]]
    scales: [[0.031, 0.006, 0.075]]
    colors: [ivory, ivory, ivory, ivory, ivory,
             mistyrose, mistyrose, mistyrose, mistyrose, mistyrose,
             pink, pink, pink, pink, pink,
             hotpink, hotpink, hotpink, hotpink, hotpink,
             deeppink, deeppink, deeppink]
  outer2: {<<: *petal, transform: {rotate: [0, 40, 0]}}
  outer3: {<<: *petal, transform: {rotate: [0, 80, 0]}}
  outer4: {<<: *petal, transform: {rotate: [0, 120, 0]}}
  outer5: {<<: *petal, transform: {rotate: [0, 160, 0]}}
  outer6: {<<: *petal, transform: {rotate: [0, 200, 0]}}
  outer7: {<<: *petal, transform: {rotate: [0, 240, 0]}}
  outer8: {<<: *petal, transform: {rotate: [0, 280, 0]}}
  outer9: {<<: *petal, transform: {rotate: [0, 320, 0]}}
  middle1: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 20, 0]}}
  middle2: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 71, 0]}}
  middle3: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 123, 0]}}
  middle4: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 174, 0]}}
  middle5: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 226, 0]}}
  middle6: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 277, 0]}}
  middle7: {<<: *petal, transform: {scale: 0.88, rotate: [-22, 329, 0]}}
  inner1: {<<: *petal, transform: {scale: 0.7, rotate: [-42, 5, 0]}}
  inner2: {<<: *petal, transform: {scale: 0.7, rotate: [-42, 77, 0]}}
  inner3: {<<: *petal, transform: {scale: 0.7, rotate: [-42, 149, 0]}}
  inner4: {<<: *petal, transform: {scale: 0.7, rotate: [-42, 221, 0]}}
  inner5: {<<: *petal, transform: {scale: 0.7, rotate: [-42, 293, 0]}}
  stamens:
    type: gaussians3d
    random: {count: 150, seed: 1}
    scales: [[0.05, 0.3, 0.05]]
    quats: [1, 0, 0, 0]
    colors: gold
    transform: {scale: 0.14, translate: [0, 0.3, 0]}
  water:
    type: gaussians3d
    means: [[0, -0.3, -0.6]]
    scales: [[0.9, 0.01, 0.7]]
    colors: "#137a63"
