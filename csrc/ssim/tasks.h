// The fused SSIM tasks: the metric, its gradient, and the photometric loss (L1, L2 and D-SSIM). Each device
// has one driver for all of them.
//
// A driver's job is a tile of one channel. It loads each pair of values with `read`. If the task has a
// gradient, it then calls `write` for each pixel with the moments' gradients for the sum of 1 - SSIM, so that
// no SSIM map is stored. Last, it calls `flush` with the tile's sums.
#pragma once

#include "ssim/math.h"

namespace rk::ssim {

struct ValuePair {
  float a, b;
};

// A job's sums of 1 - SSIM, of the absolute errors and of the squared errors.
struct TileSums {
  float dissimilarity, absolute, squared;
};

// The shape (images, height, width, channels) of the inputs, and the windows that fit it.
struct ImageShape {
  int images, height, width, channels;
  Window1D vertical, horizontal;

  ImageShape(int images, int height, int width, int channels)
      : images(images),
        height(height),
        width(width),
        channels(channels),
        vertical(Window1D::for_length(height)),
        horizontal(Window1D::for_length(width)) {}

  size_t pixels() const { return size_t(images) * height * width; }
  size_t values() const { return pixels() * channels; }
  double windows() const { return double(vertical.positions) * horizontal.positions * channels; }

  RK_HD bool has_pixel(int x, int y) const {
    return unsigned(x) < unsigned(width) && unsigned(y) < unsigned(height);
  }
  RK_HD bool has_window(int x, int y) const {
    return unsigned(x) < unsigned(horizontal.positions) && unsigned(y) < unsigned(vertical.positions);
  }
};

// A tile of one channel, of WindowsX x WindowsY windows. With a gradient, those are all the windows over its
// own pixels.
template <int WindowsX, int WindowsY, bool WithGradient>
struct TileJob {
  static constexpr int kMargin = WithGradient ? kHalo : 0, kWidth = WindowsX - kMargin,
                       kHeight = WindowsY - kMargin;

  int image, channel;
  int left, top;  // of the first window

  RK_HD TileJob(const ImageShape& shape, int job_index) : channel(job_index % shape.channels) {
    const int tile = job_index / shape.channels, row = tile / tiles_x(shape);
    image = row / tiles_y(shape);
    left = tile % tiles_x(shape) * kWidth - kMargin, top = row % tiles_y(shape) * kHeight - kMargin;
  }

  static int count(const ImageShape& shape) {
    return shape.images * tiles_y(shape) * tiles_x(shape) * shape.channels;
  }

  RK_HD size_t pixel(const ImageShape& shape, int x, int y) const {
    return (size_t(image) * shape.height + y) * shape.width + x;
  }

 private:
  RK_HD static int tiles_x(const ImageShape& shape) { return (shape.width + kWidth - 1) / kWidth; }
  RK_HD static int tiles_y(const ImageShape& shape) { return (shape.height + kHeight - 1) / kHeight; }
};

struct ImagePair {
  ImageShape shape;
  const float *a, *b;
  float inv_range;

  RK_HD ValuePair read(auto pixel, int channel) const {
    const size_t at = pixel * shape.channels + channel;
    return {a[at] * inv_range, b[at] * inv_range};
  }
};

// Writes each job's sum of 1 - SSIM, for the caller to add up in a fixed order.
struct SsimForward : ImagePair {
  static constexpr bool kWithGradient = false;
  float* partials;

  RK_HD void flush(int job, const TileSums& totals) const { partials[job] = totals.dissimilarity; }
};

// Writes the gradient of a. SSIM is symmetric, so that of b is the same with the two swapped.
struct SsimBackward : ImagePair {
  static constexpr bool kWithGradient = true;
  const float* grad_ssim;  // for each image
  float inv_windows;
  float* gradient;

  RK_HD void write(int image, auto pixel, int channel, const float* grad_moments, TileSums&) const {
    const auto [a, b] = read(pixel, channel);
    gradient[pixel * shape.channels + channel] =
        -grad_ssim[image] * inv_windows * inv_range * pixel_moments_vjp(a, b, grad_moments);
  }

  RK_HD void flush(int, const TileSums&) const {}
};

struct LossWeights {
  float l2, l1, ssim;
};

// The photometric loss of an RGB render against a uint8 target image, with its gradient. Where a mask hides
// the target, the render is taken to equal it.
struct PhotometricLossTask {
  static constexpr bool kWithGradient = true;
  static constexpr int kColors = 3, kLosses = 2;
  // Losses are summed in fixed point, so the order of the jobs does not matter.
  static constexpr float kLossUnit = 0x1p-40f;

  ImageShape shape;
  const uint8_t* target;  // RGB, or premultiplied RGBA
  int target_channels;
  const uint8_t* mask;      // may be null
  const float* background;  // RGB, which both images are composited over
  LossWeights weights;      // divided by the number of values or windows
  float inv_values;
  int64_t* losses;  // the loss and the mean squared error, in units of kLossUnit
  const float* rendered;
  float* gradient;

  RK_HD ValuePair read(auto pixel, int channel) const {
    const uint8_t* target_pixel = target + pixel * target_channels;
    float target_value = target_pixel[channel] * kInv255;
    if (target_channels > kColors)
      target_value += (1.f - target_pixel[kColors] * kInv255) * background[channel];
    const float rendered_value = rendered[pixel * kColors + channel];
    return {mask ? target_value + mask_weight(pixel) * (rendered_value - target_value) : rendered_value,
            target_value};
  }

  RK_HD void write(int, auto pixel, int channel, const float* grad_moments, TileSums& totals) const {
    const auto [a, b] = read(pixel, channel);
    const float error = a - b, sign = float(error > 0.f) - float(error < 0.f);
    totals.absolute += fabsf(error), totals.squared += error * error;
    const float sum =
        2.f * weights.l2 * error + weights.l1 * sign + weights.ssim * pixel_moments_vjp(a, b, grad_moments);
    gradient[pixel * kColors + channel] = mask ? mask_weight(pixel) * sum : sum;
  }

  RK_HD void flush(int, const TileSums& totals) const {
    add_fixed_point(losses, weights.l2 * totals.squared + weights.l1 * totals.absolute +
                                weights.ssim * totals.dissimilarity);
    add_fixed_point(losses + 1, inv_values * totals.squared);
  }

 private:
  static constexpr float kInv255 = 1.f / 255;

  RK_HD float mask_weight(auto pixel) const { return mask[pixel] * kInv255; }

  RK_HD static void add_fixed_point(int64_t* total, float term) {
    // The cap on a term. A NaN counts as this too, and so does what cancellation leaves of the SSIM of a
    // render with huge values.
    constexpr float kMaxTerm = 1e3f;
    const int64_t units = int64_t((fabsf(term) < kMaxTerm ? term : kMaxTerm) * (1 / kLossUnit));
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(total), units);
#else
    __atomic_fetch_add(total, units, __ATOMIC_RELAXED);
#endif
  }
};

template <class Backend>
struct Kernels {
  Device device;

  int num_partials(const ImageShape& shape) const;
  void run(const SsimForward& task) const;
  void run(const SsimBackward& task) const;
  void run(const PhotometricLossTask& task) const;
};

}  // namespace rk::ssim
