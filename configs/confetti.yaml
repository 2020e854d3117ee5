# Generated Gaussians over a transparent background, which gives the image an alpha channel.
image: {size: [320, 200], background: transparent}
objects:
  confetti:
    type: gaussians2d
    random: {count: 300, seed: 1}
