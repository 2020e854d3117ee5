// Points as discs in the image, of which each pixel composites its nearest few (Wiles et al., 2020).
#pragma once

#include "unsorted_raster/op.h"

namespace rk::points {

enum Mode { kAlpha, kNorm, kSum };

// A listing's details are the squared distances from the pixel's centre, in square pixels.
struct Settings {
  int mode;

  Settings(float number) : mode(int(number)) {}

  static int details_for(int slots) { return slots; }

  template <class Driver>
  struct Op;
};

}  // namespace rk::points
