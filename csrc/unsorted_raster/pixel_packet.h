// Pixel packets: the pixels that one value of the number type holds. That is one on the GPU, and 4x2 on the
// CPU, which wastes fewer SIMD lanes on a small primitive than a row of eight would.
#pragma once

#include "core/image_batch.h"
#include "core/real.h"

namespace rk::unsorted_raster {

// The index type and the packet shape that go with a number type.
template <class T>
struct LaneTraits;

template <>
struct LaneTraits<float> {
  using Index = int;
  static constexpr int kWidth = 1, kHeight = 1;

  template <class Read>
  RK_HD static float generate(Read read) {
    return read(0);
  }
};

RK_HD float& lane(float& value, int) { return value; }
RK_HD float lane(const float& value, int) { return value; }
RK_HD int lane(const int& value, int) { return value; }

#ifndef __CUDACC__

template <>
struct LaneTraits<VFloat> {
  using Index = VInt;
  static constexpr int kWidth = 4, kHeight = 2;

  template <class Read>
  RK_HD static VFloat generate(Read read) {
    return generate_vfloat(read);
  }
};

RK_HD float& lane(VFloat& values, int k) { return reinterpret_cast<float*>(&values)[k]; }
RK_HD float lane(const VFloat& values, int k) { return values[k]; }
RK_HD int lane(const VInt& values, int k) { return values[k]; }

#endif

template <class T>
using IndexOf = typename LaneTraits<T>::Index;

// A packet's position in the batch, and its reads and writes of images.
template <class T>
struct PixelPacket {
  static constexpr int kWidth = LaneTraits<T>::kWidth, kHeight = LaneTraits<T>::kHeight,
                       kSize = kWidth * kHeight;

  int image, left, top;
  size_t index;  // among all the batch's packets, in row-major order

  RK_HD static int columns(const ImageBatchShape& dims) { return (dims.width + kWidth - 1) / kWidth; }
  RK_HD static int rows(const ImageBatchShape& dims) { return (dims.height + kHeight - 1) / kHeight; }
  RK_HD static size_t count(const ImageBatchShape& dims) {
    return size_t(dims.images) * rows(dims) * columns(dims);
  }

  // `column` and `row` count packets.
  RK_HD static PixelPacket at(const ImageBatchShape& dims, int image, int column, int row) {
    return {image, column * kWidth, row * kHeight,
            size_t(unsigned(image * rows(dims) + row)) * unsigned(columns(dims)) + unsigned(column)};
  }

  // The pixels' centres.
  RK_HD T x() const {
    return float(left) + LaneTraits<T>::generate([](int k) { return k % kWidth + .5f; });
  }
  RK_HD T y() const {
    return float(top) + LaneTraits<T>::generate([](int k) { return k / kWidth + .5f; });
  }

  RK_HD auto inside(const ImageBatchShape& dims) const {
    return x() < float(dims.width) && y() < float(dims.height);
  }

  // Calls visit(lane, pixel) for the pixels that are in the image.
  template <class Visit>
  RK_HD void for_each_pixel(const ImageBatchShape& dims, Visit visit) const {
    for (int k = 0; k < kSize; ++k) {
      const int x = left + k % kWidth, y = top + k / kWidth;
      if (x < dims.width && y < dims.height) visit(k, dims.pixel(image, x, y));
    }
  }

  // Reads one channel of an image with `channels` of them. Gives zero outside it, and if `image` is null.
  RK_HD T read(const ImageBatchShape& dims, const float* image, int channels = 1, int channel = 0) const {
    T values = T{};
    if (image && channel < channels)
      for_each_pixel(dims, [&](int k, size_t pixel) { lane(values, k) = image[pixel * channels + channel]; });
    return values;
  }

  RK_HD void write(const ImageBatchShape& dims, const T& values, float* image, int channels = 1,
                   int channel = 0) const {
    for_each_pixel(dims, [&](int k, size_t pixel) { image[pixel * channels + channel] = lane(values, k); });
  }
};

// Several values for each packet. On the GPU each has a plane (SoA), so that a warp's accesses coalesce. On
// the CPU a packet's lie together (AoS), so that they share cache lines and do not conflict in cache sets.
template <class Value>
struct PacketPlanes {
  Value* values;
  size_t packets;
  int planes;

  PacketPlanes(Arena& arena, size_t packets, int planes)
      : values(arena.allocate<Value>(packets * planes)), packets(packets), planes(planes) {}

  template <class T>
  RK_HD Value& at(const PixelPacket<T>& packet, int plane = 0) const {
    return values[PixelPacket<T>::kSize == 1 ? plane * packets + packet.index
                                             : packet.index * planes + plane];
  }
};

}  // namespace rk::unsorted_raster
