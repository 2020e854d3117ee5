// What is worked out from the windows of two images. Each device has one driver for all of these.
//
// A driver takes a tile of one channel as a job. It reads each pair of values with `read`. If the task has a
// gradient, it then calls `write` for each pixel with that of the sum of 1 - SSIM, so that no map is stored.
// Last, it hands in the tile's totals.
#pragma once

#include "ssim/math.h"

namespace rk::ssim {

struct Pair {
  float a, b;
};

struct Totals {
  float dissimilarity, absolute, squared;
};

// Images of shape (images, height, width, channels).
struct Extent {
  int images, height, width, channels;
  Window down, across;

  Extent(int images, int height, int width, int channels)
      : images(images),
        height(height),
        width(width),
        channels(channels),
        down(Window::along(height)),
        across(Window::along(width)) {}

  size_t pixels() const { return size_t(images) * height * width; }
  size_t values() const { return pixels() * channels; }
  double windows() const { return double(down.starts) * across.starts * channels; }

  RK_HD bool has_pixel(int x, int y) const {
    return unsigned(x) < unsigned(width) && unsigned(y) < unsigned(height);
  }
  RK_HD bool has_window(int x, int y) const {
    return unsigned(x) < unsigned(across.starts) && unsigned(y) < unsigned(down.starts);
  }
};

// A job covers Wide x Tall windows. With a gradient, those are all the windows over its own pixels.
template <int Wide, int Tall, bool WithGradient>
struct Job {
  static constexpr int kMargin = WithGradient ? kHalo : 0, kWidth = Wide - kMargin, kHeight = Tall - kMargin;

  int image, channel;
  int left, top;  // of the first window

  RK_HD Job(const Extent& extent, int number) : channel(number % extent.channels) {
    const int tile = number / extent.channels, row = tile / across(extent);
    image = row / down(extent);
    left = tile % across(extent) * kWidth - kMargin, top = row % down(extent) * kHeight - kMargin;
  }

  static int count(const Extent& extent) {
    return extent.images * down(extent) * across(extent) * extent.channels;
  }

  RK_HD size_t pixel(const Extent& extent, int x, int y) const {
    return (size_t(image) * extent.height + y) * extent.width + x;
  }

 private:
  RK_HD static int across(const Extent& extent) { return (extent.width + kWidth - 1) / kWidth; }
  RK_HD static int down(const Extent& extent) { return (extent.height + kHeight - 1) / kHeight; }
};

struct TwoImages {
  Extent extent;
  const float *a, *b;
  float over_range;

  RK_HD Pair read(auto pixel, int channel) const {
    const size_t at = pixel * extent.channels + channel;
    return {a[at] * over_range, b[at] * over_range};
  }
};

// Each job's sum of 1 - SSIM, for the caller to add up in a fixed order.
struct Score : TwoImages {
  static constexpr bool kWithGradient = false;
  float* parts;

  RK_HD void hand_in(int job, const Totals& totals) const { parts[job] = totals.dissimilarity; }
};

// The gradient of a. SSIM is symmetric, so that of b is the same with the two swapped.
struct ScoreGradient : TwoImages {
  static constexpr bool kWithGradient = true;
  const float* upstream;  // for each image
  float per_window;
  float* gradient;

  RK_HD void write(int image, auto pixel, int channel, const float* slopes, Totals&) const {
    const auto [a, b] = read(pixel, channel);
    gradient[pixel * extent.channels + channel] =
        -upstream[image] * per_window * over_range * gradient_of(a, b, slopes);
  }

  RK_HD void hand_in(int, const Totals&) const {}
};

struct LossWeights {
  float l2, l1, ssim;
};

// The loss of an RGB render against an 8-bit photo, with its gradient. Where a mask hides the photo, the
// render is taken to equal it.
struct PhotoLoss {
  static constexpr bool kWithGradient = true;
  static constexpr int kColors = 3, kErrors = 2;
  // Errors are summed in fixed point, so the order of the jobs does not matter.
  static constexpr float kErrorUnit = 0x1p-40f;

  Extent extent;
  const uint8_t* levels;  // RGB, or premultiplied RGBA
  int photo_channels;
  const uint8_t* mask;      // may be null
  const float* background;  // what both lie over
  LossWeights weights;      // of one value or window
  float per_value;
  int64_t* errors;  // the loss and the mean squared error
  const float* drawn;
  float* gradient;

  RK_HD Pair read(auto pixel, int channel) const {
    const uint8_t* photo = levels + pixel * photo_channels;
    float wanted = photo[channel] * kPerLevel;
    if (photo_channels > kColors) wanted += (1.f - photo[kColors] * kPerLevel) * background[channel];
    const float found = drawn[pixel * kColors + channel];
    return {mask ? wanted + share(pixel) * (found - wanted) : found, wanted};
  }

  RK_HD void write(int, auto pixel, int channel, const float* slopes, Totals& totals) const {
    const auto [a, b] = read(pixel, channel);
    const float error = a - b, sign = float(error > 0.f) - float(error < 0.f);
    totals.absolute += fabsf(error), totals.squared += error * error;
    const float sum = 2.f * weights.l2 * error + weights.l1 * sign + weights.ssim * gradient_of(a, b, slopes);
    gradient[pixel * kColors + channel] = mask ? share(pixel) * sum : sum;
  }

  RK_HD void hand_in(int, const Totals& totals) const {
    tally(errors,
          weights.l2 * totals.squared + weights.l1 * totals.absolute + weights.ssim * totals.dissimilarity);
    tally(errors + 1, per_value * totals.squared);
  }

 private:
  static constexpr float kPerLevel = 1.f / 255;

  RK_HD float share(auto pixel) const { return mask[pixel] * kPerLevel; }

  RK_HD static void tally(int64_t* total, float part) {
    // A NaN counts as this too, and so does what cancellation leaves of the SSIM of a vast render.
    constexpr float kLargestPart = 1e3f;
    const int64_t units = int64_t((fabsf(part) < kLargestPart ? part : kLargestPart) * (1 / kErrorUnit));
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

  int score_parts(const Extent& extent) const;
  void run(const Score& task) const;
  void run(const ScoreGradient& task) const;
  void run(const PhotoLoss& task) const;
};

}  // namespace rk::ssim
