// Traversal of a 2D Gaussian's pixels on the CPU, eight columns at a time: splatting into a tile, and
// gathering a gradient. The op and the fused fit share it.
#pragma once

#include "core/loose_grid.h"
#include "core/simd.h"
#include "gaussians2d/math.h"

namespace rk::gaussians2d::cpu {

// A tile of four channels fits in the second-level cache with room to spare.
constexpr int kTileWidth = 256, kTileHeight = 32;
constexpr int kCellShift = 4;
// The prefetch distance, in Gaussians. They are visited in another order than they are stored.
constexpr int kPrefetch = 8;

// A planar image, whose rows each hold C runs of one channel. Padding follows each run, so that a vector may
// pass its end.
template <int C>
struct Planes {
  float* data;
  int64_t stride;

  static constexpr int64_t stride_for(int width) { return (width + kLanes - 1) / kLanes * kLanes + kLanes; }
  RK_HD float* at(int x, int y, int channel = 0) const {
    return data + (int64_t(y) * C + channel) * stride + x;
  }
  RK_HD Planes from(int x, int y) const { return {at(x, y), stride}; }
};

// One thread's tile, on its stack.
template <int C>
struct TileBuffer {
  static constexpr int64_t kStride = Planes<C>::stride_for(kTileWidth);
  alignas(64) float values[kTileHeight * C * kStride] = {};

  RK_HD Planes<C> planes() { return {values, kStride}; }
};

// Calls visit(pixel, u, v, weight) for vectors that cover the ellipse within `box`; `weight` is zero outside
// either. It traverses the parallelogram around the ellipse rather than exact spans: every row then takes the
// same number of vectors, and the branches are predictable.
template <int C, class Visit>
RK_HD void for_each_vector(const Ellipse& e, float cutoff, const PixelBox& box, const Planes<C>& planes,
                           Visit visit) {
  const float inverse_a = 1.f / e.a, half = cutoff * inverse_a, slope = e.b * inverse_a;
  const int length = int(vmin(2.f * half + 1.f, float(box.width())));
  const VFloat leftmost = broadcast(float(box.left)), rightmost = broadcast(float(box.right + 1 - length));

  for (int top = box.top; top <= box.bottom; top += kLanes) {
    // Set up eight rows at once, a lane each.
    const VFloat dy = kLaneIndex + float(top) - e.y;
    const VFloat edge = clamp(e.x - half - slope * dy, leftmost, rightmost);
    VInt starts = __builtin_convertvector(edge, VInt);
    starts -= __builtin_convertvector(starts, VFloat) < edge;  // rounds up: a true comparison is -1
    const VFloat first_us = e.a * (__builtin_convertvector(starts, VFloat) - e.x) + e.b * dy;
    const VFloat vs = e.c * dy, vvs = vs * vs;
    const int rows = vmin(kLanes, box.bottom - top + 1);

    // Down the rows innermost: most Gaussians are only one vector wide.
    for (int offset = 0; offset < length; offset += kLanes) {
      const VFloat columns = kLaneIndex + float(offset), u_offsets = e.a * columns;
      const VFloat limit = columns < float(length) ? broadcast(cutoff * cutoff) : broadcast(-1.f);
#pragma GCC unroll 1
      for (int row = 0; row < rows; ++row) {
        const VFloat u = u_offsets + first_us[row], q = u * u + vvs[row];
        visit(planes.at(starts[row] + offset, top + row), u, broadcast(vs[row]),
              zero_unless(q <= limit, vexp2(q * kFalloffExponent)));
      }
    }
  }
}

template <int C>
RK_HD void splat(Ellipse e, const float* colors, float cutoff, PixelBox box, Planes<C> planes) {
  float color[C];  // a copy, which no store can change
  for (int k = 0; k < C; ++k) color[k] = colors[k];
  for_each_vector(e, cutoff, box, planes, [&](float* pixel, VFloat, VFloat, VFloat weight) {
    for (int k = 0; k < C; ++k, pixel += planes.stride) store(pixel, load(pixel) + weight * color[k]);
  });
}

// Adds the Gaussian's sums (math.h) over `box` to `sums`. With `kAnySize`, u and v may overflow outside the
// ellipse, and are cleared there. `kMasked` applies `masked_gradient`.
template <int C, bool kAnySize, bool kMasked = false>
RK_HD void gather(Ellipse e, const float* color, float cutoff, PixelBox box, Planes<C> gradients,
                  float* sums) {
  constexpr int kStripRows = 64;  // float sums stay accurate over this many rows of the widest image
  for (int top = box.top; top <= box.bottom; top += kStripRows) {
    const PixelBox strip = {box.left, top, box.right, vmin(top + kStripRows - 1, box.bottom)};
    VFloat lanes[kSums<C>] = {};
    for_each_vector(e, cutoff, strip, gradients, [&](float* pixel, VFloat u, VFloat v, VFloat weight) {
      VFloat gradient[C];
      for (int k = 0; k < C; ++k) gradient[k] = load(pixel + k * gradients.stride);
      for (int k = 0; kMasked && k < C; ++k) {
        gradient[k] = zero_unless(weight > 0.f, masked_gradient(gradient[k], u * u + v * v, cutoff));
      }
      if constexpr (kAnySize) u = zero_unless(weight > 0.f, u), v = zero_unless(weight > 0.f, v);
      add_pixel<C>(lanes, color, u, v, weight, gradient);
    });
    for (int k = 0; k < kSums<C>; k += kLanes)
      store(sums + k, load(sums + k) + transpose_reduce_add(lanes + k));
  }
}

}  // namespace rk::gaussians2d::cpu
