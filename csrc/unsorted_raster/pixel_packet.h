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
struct Lanes<Floats> {
  using Index = Ints;
  static constexpr int kAcross = 4, kDown = 2;

  template <class Read>
  RK_HD static Floats from(Read read) {
    return by_lane(read);
  }
};

RK_HD float& lane(Floats& values, int k) { return reinterpret_cast<float*>(&values)[k]; }
RK_HD float lane(const Floats& values, int k) { return values[k]; }
RK_HD int lane(const Ints& values, int k) { return values[k]; }

#endif

template <class T>
using IndexOf = typename Lanes<T>::Index;

template <class T>
struct Stamp {
  static constexpr int kAcross = Lanes<T>::kAcross, kDown = Lanes<T>::kDown, kSize = kAcross * kDown;

  int picture, left, top;
  size_t index;  // among all the canvas's stamps, row by row

  RK_HD static int columns(const Canvas& canvas) { return (canvas.width + kAcross - 1) / kAcross; }
  RK_HD static int rows(const Canvas& canvas) { return (canvas.height + kDown - 1) / kDown; }
  RK_HD static size_t count(const Canvas& canvas) {
    return size_t(canvas.pictures) * rows(canvas) * columns(canvas);
  }

  // `column` and `row` count stamps.
  RK_HD static Stamp at(const Canvas& canvas, int picture, int column, int row) {
    return {picture, column * kAcross, row * kDown,
            size_t(unsigned(picture * rows(canvas) + row)) * unsigned(columns(canvas)) + unsigned(column)};
  }

  // The pixels' centres.
  RK_HD T x() const {
    return float(left) + Lanes<T>::from([](int k) { return k % kAcross + .5f; });
  }
  RK_HD T y() const {
    return float(top) + Lanes<T>::from([](int k) { return k / kAcross + .5f; });
  }

  RK_HD auto inside(const Canvas& canvas) const {
    return x() < float(canvas.width) && y() < float(canvas.height);
  }

  // Calls visit(lane, pixel) for the pixels that are in the picture.
  template <class Visit>
  RK_HD void each_pixel(const Canvas& canvas, Visit visit) const {
    for (int k = 0; k < kSize; ++k) {
      const int x = left + k % kAcross, y = top + k / kAcross;
      if (x < canvas.width && y < canvas.height) visit(k, canvas.pixel(picture, x, y));
    }
  }

  // One channel of a picture with `channels` of them. It is zero outside, and if there is no picture.
  RK_HD T read(const Canvas& canvas, const float* picture, int channels = 1, int channel = 0) const {
    T values = T{};
    if (picture && channel < channels)
      each_pixel(canvas, [&](int k, size_t pixel) { lane(values, k) = picture[pixel * channels + channel]; });
    return values;
  }

  RK_HD void write(const Canvas& canvas, const T& values, float* picture, int channels = 1,
                   int channel = 0) const {
    each_pixel(canvas, [&](int k, size_t pixel) { picture[pixel * channels + channel] = lane(values, k); });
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
      : values(arena.take<Value>(stamps * planes)), stamps(stamps), planes(planes) {}

  template <class T>
  RK_HD Value& at(const Stamp<T>& stamp, int plane = 0) const {
    return values[Stamp<T>::kSize == 1 ? plane * stamps + stamp.index : stamp.index * planes + plane];
  }
};

}  // namespace rk::unsorted_raster
