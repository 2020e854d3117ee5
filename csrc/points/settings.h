// The settings of the point rasteriser. Points are discs in screen space, and each pixel composites its K
// nearest, as in SynSin (Wiles et al., 2020) and PyTorch3D.
#pragma once

#include "unsorted_raster/op.h"

namespace rk::points {

// The compositor: PyTorch3D's alpha_composite, norm_weighted_sum or weighted_sum.
enum Mode { kAlpha, kNorm, kSum };

// The hit lists' `details` are squared distances from the pixel's centre, in pixels² (PyTorch3D: dists).
struct Settings {
  int mode;

  Settings(float number) : mode(int(number)) {}

  static int num_details(int slots) { return slots; }

  template <class Driver>
  struct Op;
};

}  // namespace rk::points
