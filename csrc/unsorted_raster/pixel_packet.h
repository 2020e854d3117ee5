// A stamp is the pixels that one number holds: a single one on the GPU, and four by two on the CPU, which
// wastes fewer lanes on a small item than a row of eight would.
#pragma once

#include "core/image_batch.h"
#include "core/real.h"

namespace rk::unsorted_raster {

template <class T>
struct Lanes;

template <>
struct Lanes<float> {
  using Index = int;
  static constexpr int kAcross = 1, kDown = 1;

  template <class Read>
  RK_HD static float from(Read read) {
    return read(0);
  }
};

RK_HD float& lane(float& value, int) { return value; }
RK_HD float lane(const float& value, int) { return value; }
RK_HD int lane(const int& value, int) { return value; }

#ifndef __CUDACC__

template <>
struct Lanes<VFloat> {
  using Index = VInt;
  static constexpr int kAcross = 4, kDown = 2;

  template <class Read>
  RK_HD static VFloat from(Read read) {
    return generate_vfloat(read);
  }
};

RK_HD float& lane(VFloat& values, int k) { return reinterpret_cast<float*>(&values)[k]; }
RK_HD float lane(const VFloat& values, int k) { return values[k]; }
RK_HD int lane(const VInt& values, int k) { return values[k]; }

#endif

template <class T>
using IndexOf = typename Lanes<T>::Index;

template <class T>
struct Stamp {
  static constexpr int kAcross = Lanes<T>::kAcross, kDown = Lanes<T>::kDown, kSize = kAcross * kDown;

  int image, left, top;
  size_t index;  // among all the canvas's stamps, row by row

  RK_HD static int columns(const ImageBatchShape& dims) { return (dims.width + kAcross - 1) / kAcross; }
  RK_HD static int rows(const ImageBatchShape& dims) { return (dims.height + kDown - 1) / kDown; }
  RK_HD static size_t count(const ImageBatchShape& dims) {
    return size_t(dims.images) * rows(dims) * columns(dims);
  }

  // `column` and `row` count stamps.
  RK_HD static Stamp at(const ImageBatchShape& dims, int image, int column, int row) {
    return {image, column * kAcross, row * kDown,
            size_t(unsigned(image * rows(dims) + row)) * unsigned(columns(dims)) + unsigned(column)};
  }

  // The pixels' centres.
  RK_HD T x() const {
    return float(left) + Lanes<T>::from([](int k) { return k % kAcross + .5f; });
  }
  RK_HD T y() const {
    return float(top) + Lanes<T>::from([](int k) { return k / kAcross + .5f; });
  }

  RK_HD auto inside(const ImageBatchShape& dims) const {
    return x() < float(dims.width) && y() < float(dims.height);
  }

  // Calls visit(lane, pixel) for the pixels that are in the image.
  template <class Visit>
  RK_HD void each_pixel(const ImageBatchShape& dims, Visit visit) const {
    for (int k = 0; k < kSize; ++k) {
      const int x = left + k % kAcross, y = top + k / kAcross;
      if (x < dims.width && y < dims.height) visit(k, dims.pixel(image, x, y));
    }
  }

  // One channel of an image with `channels` of them. It is zero outside, and if there is no image.
  RK_HD T read(const ImageBatchShape& dims, const float* image, int channels = 1, int channel = 0) const {
    T values = T{};
    if (image && channel < channels)
      each_pixel(dims, [&](int k, size_t pixel) { lane(values, k) = image[pixel * channels + channel]; });
    return values;
  }

  RK_HD void write(const ImageBatchShape& dims, const T& values, float* image, int channels = 1,
                   int channel = 0) const {
    each_pixel(dims, [&](int k, size_t pixel) { image[pixel * channels + channel] = lane(values, k); });
  }
};

// Several values for each stamp. On the GPU each has a plane, so that a warp's accesses are neighbours. On
// the CPU a stamp's lie together, so that they share its cache's lines and do not fight over its sets.
template <class Value>
struct Planes {
  Value* values;
  size_t stamps;
  int planes;

  Planes(Arena& arena, size_t stamps, int planes)
      : values(arena.allocate<Value>(stamps * planes)), stamps(stamps), planes(planes) {}

  template <class T>
  RK_HD Value& at(const Stamp<T>& stamp, int plane = 0) const {
    return values[Stamp<T>::kSize == 1 ? plane * stamps + stamp.index : stamp.index * planes + plane];
  }
};

}  // namespace rk::unsorted_raster
