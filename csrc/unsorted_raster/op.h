// The unsorted rasteriser that spheres and points share: its inputs, its outputs and the Driver interface.
// Neither blend needs a depth sort, so both use one driver for each device.
//
// A family (spheres or points) writes its op once, as a template on a Driver, and `Kernels` runs it through
// kernels.h. driver_cpu.h and driver.cuh assign the work to threads. A Driver has a number type `Real` (see
// pixel_packet.h), a `Scratch` of its own, and:
//   bin(binning, project)   bins each primitive by the pixel box that project(camera, primitive) returns
//   rasterize(pass)         gives each pixel packet the primitives that may cover it, in the grid's order
//   for_each_packet(body)   calls body(packet)
//   gather(pass)            sums eight values over each primitive's box
//   for_each_primitive(partials, body)
//                           calls body(camera, primitive, grad_camera), and sums the last into `partials`
//
// A `rasterize` pass has a `State` for each packet and an `Entry` for each primitive, and offers:
//   init(state, packet), entry(primitive), add(state, entry, primitive) and finish(state, packet)
//   merge(state, other)       combines the states of warps that each took a slice of the primitives
//   end_round(state, packet)  returns whether to visit all the primitives once more
// A `gather` pass offers entry(primitive), add(entry, packet, sums) and store(primitive, k, total).
// Both have `records`, which the driver may prefetch by primitive.
//
// Both passes are deterministic on either device, with no float atomics and no host synchronisation.
#pragma once

#include "core/camera.h"
#include "core/image_batch.h"

namespace rk::unsorted_raster {

// The feature channels stored in a primitive's record, beside its geometry. The rest are its extra channels.
constexpr int kInlineChannels = 3;

// A pixel whose total weight is under this has no depth.
constexpr float kMinWeight = 1e-30f;

// A camera's gradient is written as partial sums, each over this many primitives.
constexpr int kPrimitivesPerPartial = 32;

// The partial sum that the primitive `first`, counted within its image, belongs to.
RK_HD float* camera_grad_partial(float* partials, const ImageBatchShape& dims, int image, int first) {
  const size_t partial =
      size_t(image) * ceil_div(dims.count, kPrimitivesPerPartial) + first / kPrimitivesPerPartial;
  return partials + partial * Camera<float>::kSize;
}

// The op's inputs. Arrays are (images, count, ...), and `backgrounds` is (images, channels).
struct Inputs {
  ImageBatchShape dims;
  Cameras cameras;
  const float *positions, *radii, *features;
  const float *opacities, *backgrounds;  // either may be null
  int channels;
  int slots;  // hits listed per pixel (PyTorch3D: points_per_pixel; Pulsar: n_track)
  float near, far;
  bool for_backward;  // whether the forward pass saves each pixel's state for the backward pass

  RK_HD Float3 position(int primitive) const { return load3(positions + 3 * size_t(primitive)); }
  RK_HD float opacity(int primitive) const { return opacities ? opacities[primitive] : 1.f; }
  RK_HD const float* feature_row(int primitive) const { return features + size_t(primitive) * channels; }
  RK_HD float background(int image, int channel) const {
    return backgrounds ? backgrounds[size_t(image) * channels + channel] : 0.f;
  }
  RK_HD int extra_channels() const { return vmax(channels - kInlineChannels, 0); }

  // Loads the inline channels, and returns whether all the primitive's features are finite.
  RK_HD bool load_inline_features(int primitive, float* inline_features) const {
    const float* row = feature_row(primitive);
    float zero = 0.f;
    for (int k = 0; k < kInlineChannels; ++k)
      inline_features[k] = k < channels ? row[k] : 0.f, zero += inline_features[k] - inline_features[k];
    for (int k = kInlineChannels; k < channels; ++k) zero += row[k] - row[k];
    return zero == 0.f;
  }
};

// Each pixel's `slots` nearest primitives, padded with -1 (PyTorch3D: Fragments). The family's settings.h
// says what `details` holds.
struct HitLists {
  int* ids;
  float *depths, *details;
};

struct Outputs {
  float *color, *alpha, *depth;
  HitLists hit_lists;  // may be null
};

// The gradients of the outputs, then the arrays that the backward pass writes. Any may be null.
struct Gradients {
  const float *color, *alpha, *depth, *hit_depths, *hit_details;
  float *positions, *radii, *features, *opacities;
  float* cameras;        // as partial sums
  float* transmittance;  // the background's weight in each pixel
  float* pixel_counts;   // for each primitive, the number of pixels that list it
};

// The entry points of one family on one backend (kernels.h).
template <class Settings, class Backend>
struct Kernels {
  Device device;

  void forward(const Inputs& in, Settings settings, OpMemory& memory, const Outputs& out) const;
  void backward(const Inputs& in, Settings settings, OpMemory& memory, const Gradients& grad) const;
};

}  // namespace rk::unsorted_raster
