// How a team of GPU threads visits a Gaussian's pixels. The op's backward pass and the fused fit share it.
#pragma once

#include "core/team.cuh"
#include "gaussians2d/math.h"

namespace rk::gaussians2d::cuda {

__device__ inline float falloff(float q) { return exp2f(q * kFalloffExponent); }

// Calls visit(x, y, u, v, q) for the pixels of `box` with q <= reach², stamping along each row's exact span.
// What a pixel is given does not depend on the team's shape.
template <class Team, class Visit>
__device__ void for_each_pixel(Team team, const Ellipse& e, float reach, const Box& box, Visit visit) {
  const float inverse_a = 1.f / e.a;
  for (int y = box.top + team.rank() / Team::kWide; y <= box.bottom; y += Team::kTall) {
    const float dy = float(y) - e.y, v = e.c * dy, shear = e.b * dy, vv = __fmul_rn(v, v);
    const float half = __fmul_rn(sqrtf(fmaxf(fmaf(reach, reach, -vv), 0.f)), inverse_a);
    const float centre = fmaf(-shear, inverse_a, e.x);
    // These conversions saturate, so any float is safe.
    const int first = min(max(__float2int_ru(centre - half), box.left), box.right + 1);
    const int last = min(__float2int_rd(centre + half), box.right);
#pragma unroll 1
    for (int x = first + team.rank() % Team::kWide; x <= last; x += Team::kWide) {
      const float u = fmaf(e.a, float(x) - e.x, shear);
      visit(x, y, u, v, fmaf(u, u, vv));
    }
  }
}

}  // namespace rk::gaussians2d::cuda
