// Functions for maths that is written once on a number type T: a float on the GPU, and eight on the CPU.
// Such maths has no branches on values. A comparison gives a mask, which `&&` joins and `?:` selects by.
#pragma once

#include "core/common.h"

#ifndef __CUDACC__
#include "core/simd.h"
#endif

namespace rk {

template <class T>
RK_HD T uniform(float value) {
  return value - T{};
}

template <class T>
RK_HD T magnitude(T value) {
  return greater(value, -value);
}
RK_HD float magnitude(float value) { return fabsf(value); }

RK_HD float square_root(float x) { return sqrtf(x); }
RK_HD float round_up(float x) { return ceilf(x); }
RK_HD float arc_tangent(float y, float x) { return atan2f(y, x); }
RK_HD float binary_log(float x) { return log2f(x); }
RK_HD bool any(bool mask) { return mask; }

// The GPU's fast sqrtf, sinf and cosf lose the last few digits. These keep them.
#ifdef __CUDA_ARCH__
RK_HD float exact_root(float x) { return __fsqrt_rn(x); }
RK_HD float sine(float x) { return sinpif(x * (1 / kPi)); }
RK_HD float cosine(float x) { return cospif(x * (1 / kPi)); }
#else
RK_HD float exact_root(float x) { return sqrtf(x); }
RK_HD float sine(float x) { return sinf(x); }
RK_HD float cosine(float x) { return cosf(x); }
#endif

// 2^x. For an x under -126 the result may be anything.
RK_HD float two_to_the(float x) { return exp2f(x); }

#ifndef __CUDACC__

template <class Lane>
RK_HD Floats by_lane(Lane lane) {
  return Floats{lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)};
}

RK_HD Floats square_root(Floats x) {
  Floats root;
#pragma omp simd
  for (int k = 0; k < kLanes; ++k) root[k] = sqrtf(x[k]);
  return root;
}

// Past 2^22 the result may be one too large.
RK_HD Floats round_up(Floats x) {
  const Floats nearest = (x + kRounder) - kRounder;
  return nearest < x ? nearest + 1.f : nearest;
}

RK_HD Floats arc_tangent(Floats y, Floats x) {
  return by_lane([&](int k) { return atan2f(y[k], x[k]); });
}

RK_HD Floats sine(Floats x) {
  return by_lane([&](int k) { return sine(x[k]); });
}
RK_HD Floats cosine(Floats x) {
  return by_lane([&](int k) { return cosine(x[k]); });
}

RK_HD bool any(Ints mask) {
  const Longs longs = Longs(mask);
  return (longs[0] | longs[1]) | (longs[2] | longs[3]);
}

// For a positive x = 2^e m, with m in [√½, √2): ln m = 2 artanh(s) for s = (m - 1) / (m + 1), as a series.
RK_HD Floats binary_log(Floats x) {
  constexpr int kRootHalf = 0x3f3504f3;
  const Ints exponent = Ints(Bits(x) - kRootHalf) >> 23;
  const Floats m = Floats(Bits(x) - (Bits(exponent) << 23)), s = (m - 1.f) / (m + 1.f), s2 = s * s;
  const Floats series = 1.f + s2 * (1.f / 3 + s2 * (1.f / 5 + s2 * (1.f / 7 + s2 * (1.f / 9))));
  return __builtin_convertvector(exponent, Floats) + (2 / kLn2) * s * series;
}

#endif

}  // namespace rk
