// The sums that the backward passes gather for each item, and their way out to the gradients.
#pragma once

#include "unsorted_raster/grid_index.h"
#include "unsorted_raster/op.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

// The first three are the gradient of the item's place, in whatever terms its family chooses.
enum Sum { kX, kY, kZ, kRadius, kOpacity, kFeatures };
static_assert(kFeatures + kHead == kSums);

struct alignas(16) Sums {
  float of[kSums];
};

// The gradients of the channels past the head, eight at a time. `Weights` gives an item's weight in each
// pixel.
template <class T, class Weights>
struct TailGather : Weights {
  Planes<T> upstream;  // a plane for each of those channels
  float* grad_features;
  int channels, first;

  template <class Entry>
  RK_HD void add(const Entry& entry, const Stamp<T>& stamp, T* sums) const {
    const T weight = Weights::weight(entry, stamp);
    if (!any(weight != 0.f)) return;
    for (int k = 0; k < kSums; ++k) {
      if (first + k < channels)
        sums[k] += weight != 0.f ? weight * upstream.at(stamp, first + k - kHead) : T{};
    }
  }

  RK_HD void store(int item, int k, float total) const {
    if (first + k < channels) grad_features[size_t(item) * channels + first + k] = total;
  }
};

template <class Driver, class Weights, class T>
void gather_tails(const Driver& driver, const Inputs& in, const Weights& weights, const Planes<T>& upstream,
                  const Gradients& grad) {
  for (int first = kHead; first < in.channels && grad.features; first += kSums) {
    driver.gather(TailGather<T, Weights>{weights, upstream, grad.features, in.channels, first});
  }
}

// The sums of an item that is not drawn are zero, and no pass has written the gradient of its tail.
RK_HD void write_gradients(const Inputs& in, const Gradients& grad, int item, bool drawn,
                           const Float3& position, const Sums& sums) {
  if (grad.positions) store3(grad.positions + 3 * size_t(item), position);
  if (grad.radii) grad.radii[item] = sums.of[kRadius];
  if (grad.opacities) grad.opacities[item] = sums.of[kOpacity];
  if (!grad.features) return;
  float* features = grad.features + size_t(item) * in.channels;
  for (int k = 0; k < kHead; ++k) {
    if (k < in.channels) features[k] = sums.of[kFeatures + k];
  }
  for (int k = kHead; k < in.channels && !drawn; ++k) features[k] = 0.f;
}

}  // namespace rk::unsorted_raster
