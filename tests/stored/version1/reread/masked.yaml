objects:
  picture: {type: gaussians2d}
fit: {target: plain.png, mask: cmyk.jpg, count: 24}
