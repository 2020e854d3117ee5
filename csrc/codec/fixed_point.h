// Logarithms and powers in integers, so that every machine derives the same lattice and the same
// probabilities from a .g2d file. The polynomials are part of the format.
#pragma once

#include "core/common.h"

namespace rk::codec {

// A fixed-point number has this many bits after the point.
constexpr int kFractionBits = 12, kOne = 1 << kFractionBits;

// log2 of a positive integer, in fixed point, to 0.01.
RK_HD constexpr int fixed_log2(uint64_t value) {
#ifdef __CUDA_ARCH__
  const int zeros = __clzll(value);
#else
  const int zeros = __builtin_clzll(value);
#endif
  const int f = int(value << zeros >> (63 - kFractionBits)) - kOne;
  return (63 - zeros) * kOne + f + ((f * (kOne - f) >> kFractionBits) * 1420 >> kFractionBits);
}

// 2^x for a fixed-point x under 50, to 0.3%, rounded down to an integer.
RK_HD constexpr int64_t fixed_exp2(int x) {
  const int f = x & (kOne - 1), shift = (x >> kFractionBits) - kFractionBits;
  const int64_t mantissa = kOne + f - ((f * (kOne - f) >> kFractionBits) * 1405 >> kFractionBits);
  return shift >= 0 ? mantissa << shift : shift > -32 ? mantissa >> -shift : 0;
}

// 2^x, rounded to the nearest integer.
RK_HD int64_t rounded_exp2(int x) { return (fixed_exp2(x + kOne) + 1) >> 1; }

}  // namespace rk::codec
