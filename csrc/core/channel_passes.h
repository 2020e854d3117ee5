// Blending any number of channels, in passes of as many as a pixel can keep in registers.
#pragma once

#include "core/common.h"

namespace rk {

// The channels that one pass blends. The first pass also serves alpha and depth.
struct Channels {
  int first, count;
};

constexpr int kWidestPass = 32;

// Calls body(width, channels) for each pass; `width` is a compile-time constant of at least `channels.count`.
template <class Body>
void for_each_pass(int channels, Body body) {
  for (int first = 0; first == 0 || first < channels; first += kWidestPass) {
    const Channels pass = {first, lesser(channels - first, kWidestPass)};
    if (pass.count <= 3) {
      body(std::integral_constant<int, 3>{}, pass);
    } else if (pass.count <= 8) {
      body(std::integral_constant<int, 8>{}, pass);
    } else {
      body(std::integral_constant<int, kWidestPass>{}, pass);
    }
  }
}

}  // namespace rk
