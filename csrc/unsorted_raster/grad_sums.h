// The gradient sums that a backward pass gathers for each primitive, and how they are written out.
#pragma once

#include "unsorted_raster/grid_index.h"
#include "unsorted_raster/op.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

// The first three are the gradient of the primitive's position, in coordinates that its family chooses.
enum GradSumIndex { kX, kY, kZ, kRadius, kOpacity, kFeatures };
static_assert(kFeatures + kInlineChannels == kNumSums);

struct alignas(16) GradSums {
  float values[kNumSums];
};

// Gathers the gradients of the extra channels, eight at a time. `Weights` gives a primitive's weight in each
// pixel.
template <class T, class Weights>
struct ExtraChannelGather : Weights {
  PacketPlanes<T> grad_extra;  // a plane for each of those channels
  float* grad_features;
  int channels, first;

  template <class Entry>
  RK_HD void add(const Entry& entry, const PixelPacket<T>& packet, T* sums) const {
    const T weight = Weights::weight(entry, packet);
    if (!any(weight != 0.f)) return;
    for (int k = 0; k < kNumSums; ++k) {
      if (first + k < channels)
        sums[k] += weight != 0.f ? weight * grad_extra.at(packet, first + k - kInlineChannels) : T{};
    }
  }

  RK_HD void store(int primitive, int k, float total) const {
    if (first + k < channels) grad_features[size_t(primitive) * channels + first + k] = total;
  }
};

template <class Driver, class Weights, class T>
void gather_extra_channels(const Driver& driver, const Inputs& in, const Weights& weights,
                           const PacketPlanes<T>& grad_extra, const Gradients& grad) {
  for (int first = kInlineChannels; first < in.channels && grad.features; first += kNumSums) {
    driver.gather(ExtraChannelGather<T, Weights>{weights, grad_extra, grad.features, in.channels, first});
  }
}

// Writes one primitive's gradients. If it is not visible, its sums are zero and no pass has written the
// gradients of its extra channels.
RK_HD void write_gradients(const Inputs& in, const Gradients& grad, int primitive, bool visible,
                           const Float3& grad_position, const GradSums& sums) {
  if (grad.positions) store3(grad.positions + 3 * size_t(primitive), grad_position);
  if (grad.radii) grad.radii[primitive] = sums.values[kRadius];
  if (grad.opacities) grad.opacities[primitive] = sums.values[kOpacity];
  if (!grad.features) return;
  float* features = grad.features + size_t(primitive) * in.channels;
  for (int k = 0; k < kInlineChannels; ++k) {
    if (k < in.channels) features[k] = sums.values[kFeatures + k];
  }
  for (int k = kInlineChannels; k < in.channels && !visible; ++k) features[k] = 0.f;
}

}  // namespace rk::unsorted_raster
