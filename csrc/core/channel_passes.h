// Compositing any number of channels, in passes of as many as a pixel can keep in registers.
#pragma once

#include "core/common.h"

namespace rk {

// The channels that one pass composites. The first pass also computes alpha and depth.
struct ChannelRange {
  int first, count;
};

constexpr int kMaxPassChannels = 32;

// Calls body(width, channels) for each pass; `width` is a compile-time constant of at least `channels.count`.
template <class Body>
void for_each_pass(int channels, Body body) {
  for (int first = 0; first == 0 || first < channels; first += kMaxPassChannels) {
    const ChannelRange pass = {first, vmin(channels - first, kMaxPassChannels)};
    if (pass.count <= 3) {
      body(std::integral_constant<int, 3>{}, pass);
    } else if (pass.count <= 8) {
      body(std::integral_constant<int, 8>{}, pass);
    } else {
      body(std::integral_constant<int, kMaxPassChannels>{}, pass);
    }
  }
}

}  // namespace rk
