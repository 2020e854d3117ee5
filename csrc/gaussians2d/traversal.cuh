// Traversal of a 2D Gaussian's pixels by a CUDA thread group, for the op's backward pass and the fused fit.
#pragma once

#include "core/thread_group.cuh"
#include "gaussians2d/math.h"

namespace rk::gaussians2d::cuda {

__device__ inline float falloff(float q) { return exp2f(q * kFalloffExponent); }

// One row of an ellipse. A pixel's values depend only on its coordinates, never on the group's shape.
struct Row {
  int y, first, last;
  float v, vv, shear;

  __device__ float u(const Ellipse& e, int x) const { return fmaf(e.a, float(x) - e.x, shear); }
  __device__ float q(float u) const { return fmaf(u, u, vv); }
};

// Calls visit(row) for this thread's rows, with the exact span of the pixels of `box` that have q <= radius².
template <class ThreadGroup, class Visit>
__device__ void for_each_row(ThreadGroup group, const Ellipse& e, float radius, const PixelBox& box,
                             Visit visit) {
  const float inverse_a = 1.f / e.a;
#pragma unroll 1
  for (int y = box.top + group.rank() / ThreadGroup::kWidth; y <= box.bottom; y += group.height()) {
    const float dy = float(y) - e.y, v = e.c * dy, shear = e.b * dy, vv = __fmul_rn(v, v);
    const float half = __fmul_rn(sqrtf(fmaxf(fmaf(radius, radius, -vv), 0.f)), inverse_a);
    const float center = fmaf(-shear, inverse_a, e.x);
    // These conversions saturate, so any float is safe.
    const int first = min(max(__float2int_ru(center - half), box.left), box.right + 1);
    visit(Row{y, first, min(__float2int_rd(center + half), box.right), v, vv, shear});
  }
}

// Calls write(x, y, q) for this thread's pixels.
template <class ThreadGroup, class Write>
__device__ void scatter(ThreadGroup group, const Ellipse& e, float radius, const PixelBox& box, Write write) {
  for_each_row(group, e, radius, box, [&](const Row& row) {
#pragma unroll 1
    for (int x = row.first + group.rank() % ThreadGroup::kWidth; x <= row.last; x += ThreadGroup::kWidth) {
      write(x, row.y, row.q(row.u(e, x)));
    }
  });
}

// Calls add(read(x, y, ahead), u, v, q) for this thread's pixels, with several reads before the first add.
// The pixel is at (x + ahead, y). `ahead` is a constant, so those reads share one address.
template <class ThreadGroup, class Read, class Add>
__device__ void gather(ThreadGroup group, const Ellipse& e, float radius, const PixelBox& box, Read read,
                       Add add) {
  constexpr int kWidth = ThreadGroup::kWidth, kInFlight = ThreadGroup::kInFlight;
  for_each_row(group, e, radius, box, [&](const Row& row) {
#pragma unroll 1
    for (int x = row.first + group.rank() % kWidth; x <= row.last; x += kInFlight * kWidth) {
      decltype(read(x, row.y, 0)) values[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k == 0 || x + k * kWidth <= row.last) values[k] = read(x, row.y, k * kWidth);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (k > 0 && x + k * kWidth > row.last) break;
        const float u = row.u(e, x + k * kWidth);
        add(values[k], u, row.v, row.q(u));
      }
    }
  });
}

}  // namespace rk::gaussians2d::cuda
