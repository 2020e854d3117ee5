// What the ops of spheres and of points take and give. Both blend in no set order, so they share drivers.
//
// A family writes its op once, as a template on a Driver, and hands it to `Kernels` through kernels.h.
// driver_cpu.h and driver.cuh decide who computes what. A Driver has a number type `Real` (see
// pixel_packet.h), a `Scratch` of its own, and:
//   file(sorting, project)  files each item under the box of pixels that project(camera, item) returns
//   draw(pass)              brings each stamp together with the items that may cover it, in their filed order
//   each_stamp(body)        calls body(stamp)
//   gather(pass)            sums eight values over each item's box
//   each_item(parts, body)  calls body(camera, item, grad_camera), and leaves the sums of the last in `parts`
//
// A pass of `draw` has a `State` for each stamp and an `Entry` for each item, and offers:
//   start(state, stamp), entry(item), add(state, entry, item) and finish(state, stamp)
//   merge(state, other)     for when the items were shared out
//   again(state, stamp)     may ask to see all the items once more
// A pass of `gather` offers entry(item), add(entry, stamp, sums) and store(item, k, total).
// Both have `records`, which the driver may prefetch by item.
//
// Nothing is added atomically and nothing is read back, so both passes repeat bit for bit on either device.
#pragma once

#include "core/camera.h"
#include "core/image_batch.h"

namespace rk::unsorted_raster {

// The channels that travel with an item's geometry. The others are its tail.
constexpr int kHead = 3;

// A pixel whose items weigh less than this has no depth.
constexpr float kMinWeight = 1e-30f;

// A camera's gradient comes in parts, each the sum over this many items.
constexpr int kItemsPerPart = 32;

// `first` counts within the image.
RK_HD float* camera_part(float* parts, const ImageBatchShape& dims, int image, int first) {
  const size_t part = size_t(image) * ceil_div(dims.count, kItemsPerPart) + first / kItemsPerPart;
  return parts + part * Camera<float>::kSize;
}

struct Inputs {
  ImageBatchShape dims;
  Cameras cameras;
  const float *positions, *radii, *features;
  const float *opacities, *backgrounds;  // either may be null
  int channels;
  int slots;  // how many of its nearest items a pixel lists
  float near, far;
  bool for_backward;  // whether the forward pass keeps what the pixels need for it

  RK_HD Float3 position(int item) const { return load3(positions + 3 * size_t(item)); }
  RK_HD float opacity(int item) const { return opacities ? opacities[item] : 1.f; }
  RK_HD const float* features_of(int item) const { return features + size_t(item) * channels; }
  RK_HD float background(int image, int channel) const {
    return backgrounds ? backgrounds[size_t(image) * channels + channel] : 0.f;
  }
  RK_HD int tail() const { return vmax(channels - kHead, 0); }

  // Returns whether all the item's features are finite.
  RK_HD bool read_head(int item, float* head) const {
    const float* all = features_of(item);
    float zero = 0.f;
    for (int k = 0; k < kHead; ++k) head[k] = k < channels ? all[k] : 0.f, zero += head[k] - head[k];
    for (int k = kHead; k < channels; ++k) zero += all[k] - all[k];
    return zero == 0.f;
  }
};

// Each pixel's nearest items, padded with -1. What `details` holds is the family's to say.
struct Listing {
  int* items;
  float *depths, *details;
};

struct Outputs {
  float *color, *alpha, *depth;
  Listing listing;  // may be null
};

// Any of these may be null.
struct Gradients {
  const float *color, *alpha, *depth, *listed_depths, *listed_details;
  float *positions, *radii, *features, *opacities;
  float* cameras;   // in parts
  float* exposure;  // the background's share of each pixel
  float* reached;   // for each item, the pixels that gave it a gradient
};

template <class Settings, class Backend>
struct Kernels {
  Device device;

  void forward(const Inputs& in, Settings settings, OpMemory& memory, const Outputs& out) const;
  void backward(const Inputs& in, Settings settings, OpMemory& memory, const Gradients& grad) const;
};

}  // namespace rk::unsorted_raster
