# A hash grid of seeded features, with a decoder that is typed out. It has detail to spare: try --scale 4.
image: {size: [480, 300]}
objects:
  map:
    type: hashgrid
    random: {count: 400k, seed: 5}
    levels: 6
    base_resolution: 5
    growth: 2.2
    # Every hidden unit adds up the first feature of each level, which is the height, and its ReLU turns on at
    # a height of its own.
    hidden_weights:
      - &height [1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0]
      - *height
      - *height
      - *height
      - *height
      - *height
      - *height
      - *height
    hidden_biases: [3, 0.5, -0.5, -0.6, -1.1, -2.6, -3.6, -4.1]
    # So each bends a ramp of colours: deep sea, shelf, shore, sand, grass, forest, rock and snow.
    output_weights:
      - [0.02, 0.25, 5.63, -6.9, 0.8, 0.55, 0.55, -0.9]
      - [0.1, 0.3, 0.3, -1.0, 0.08, 0.32, 0.96, -1.06]
      - [0.15, 0.05, -2.2, 1.3, 0.63, 0.27, 0.96, -1.16]
    output_biases: [0.02, 0.12, 0.3]
