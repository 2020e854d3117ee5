// Elementary functions for maths that is written once on a number type T: float on the GPU, and VFloat (eight
// lanes) on the CPU. Such maths has no branches on values. A comparison gives a mask, which `&&` joins and
// `?:` selects by.
#pragma once

#include "core/common.h"

#ifndef __CUDACC__
#include "core/simd.h"
#endif

namespace rk {

// `value` as a T: in every lane, if T is a vector.
template <class T>
RK_HD T broadcast(float value) {
  return value - T{};
}

template <class T>
RK_HD T vabs(T value) {
  return vmax(value, -value);
}
RK_HD float vabs(float value) { return fabsf(value); }

RK_HD float vsqrt(float x) { return sqrtf(x); }
RK_HD float vceil(float x) { return ceilf(x); }
RK_HD float vatan2(float y, float x) { return atan2f(y, x); }
RK_HD float vlog2(float x) { return log2f(x); }
RK_HD bool any(bool mask) { return mask; }

// Full-precision sqrt, sin and cos. The GPU's fast sqrtf, sinf and cosf lose the last few digits.
#ifdef __CUDA_ARCH__
RK_HD float sqrt_rn(float x) { return __fsqrt_rn(x); }
RK_HD float vsin(float x) { return sinpif(x * (1 / kPi)); }
RK_HD float vcos(float x) { return cospif(x * (1 / kPi)); }
#else
RK_HD float sqrt_rn(float x) { return sqrtf(x); }
RK_HD float vsin(float x) { return sinf(x); }
RK_HD float vcos(float x) { return cosf(x); }
#endif

// A product that the GPU's compiler does not fuse with a sum, so that it rounds alike wherever it is used.
template <class T>
RK_HD T multiply_rn(T a, T b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// 2^x. For an x under -126 the result may be anything.
RK_HD float vexp2(float x) { return exp2f(x); }

#ifndef __CUDACC__

template <class Lane>
RK_HD VFloat generate_vfloat(Lane lane) {
  return VFloat{lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)};
}

RK_HD VFloat vsqrt(VFloat x) {
  VFloat root;
#pragma omp simd
  for (int k = 0; k < kLanes; ++k) root[k] = sqrtf(x[k]);
  return root;
}

// Rounds up. Past 2^22 the result may be one too large.
RK_HD VFloat vceil(VFloat x) {
  const VFloat nearest = (x + kRoundingMagic) - kRoundingMagic;
  return nearest < x ? nearest + 1.f : nearest;
}

RK_HD VFloat vatan2(VFloat y, VFloat x) {
  return generate_vfloat([&](int k) { return atan2f(y[k], x[k]); });
}

RK_HD VFloat vsin(VFloat x) {
  return generate_vfloat([&](int k) { return vsin(x[k]); });
}
RK_HD VFloat vcos(VFloat x) {
  return generate_vfloat([&](int k) { return vcos(x[k]); });
}

RK_HD bool any(VInt mask) {
  const VUint64 longs = VUint64(mask);
  return (longs[0] | longs[1]) | (longs[2] | longs[3]);
}

// log2 of a positive x = 2^e m, with m in [√½, √2): ln m = 2 artanh(s) for s = (m - 1) / (m + 1), as a
// series.
RK_HD VFloat vlog2(VFloat x) {
  constexpr int kRootHalf = 0x3f3504f3;
  const VInt exponent = VInt(VUint(x) - kRootHalf) >> 23;
  const VFloat m = VFloat(VUint(x) - (VUint(exponent) << 23)), s = (m - 1.f) / (m + 1.f), s2 = s * s;
  const VFloat series = 1.f + s2 * (1.f / 3 + s2 * (1.f / 5 + s2 * (1.f / 7 + s2 * (1.f / 9))));
  return __builtin_convertvector(exponent, VFloat) + (2 / kLn2) * s * series;
}

#endif

}  // namespace rk
