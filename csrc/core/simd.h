// Eight floats at a time, in the compiler's vector types: AVX2 where threads.h finds it, and whatever
// the baseline offers elsewhere.
#pragma once

#include "core/common.h"

namespace rk {

constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
using Ints = int __attribute__((vector_size(kLanes * sizeof(int))));
using Bits = unsigned __attribute__((vector_size(sizeof(Floats))));
using Longs = uint64_t __attribute__((vector_size(sizeof(Floats))));
constexpr Floats kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

// A shuffle stays one instruction. GCC builds a vector that is returned as eight equal values lane by lane.
RK_HD Floats broadcast(float value) {
#if defined(__clang__) || defined(__CUDACC__)
  return value - Floats{};
#else
  return __builtin_shuffle(Floats{value}, Ints{});
#endif
}

RK_HD Floats load(const float* from) {
  Floats value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
RK_HD void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

// `value` in the lanes where a comparison held, and zero in the others, even if `value` is NaN there.
RK_HD Floats keep(Ints where, Floats value) { return Floats(Ints(value) & where); }

// A bit for each of the first `count` lanes in which a comparison held.
RK_HD unsigned lane_bits(Ints where, int count = kLanes) {
  const Ints bits = where & Ints{1, 2, 4, 8, 16, 32, 64, 128};
  const Longs longs = Longs(bits);
  const uint64_t halves = (longs[0] | longs[1]) | (longs[2] | longs[3]);
  return unsigned(halves | halves >> 32) & ((1u << count) - 1);
}

template <class Visit>
RK_HD void for_each_bit(unsigned bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// 2^x for x in [-126, 127], to a relative 2e-7. The rounded x is shifted into the exponent, and a minimax
// polynomial covers the remaining [-0.5, 0.5].
RK_HD Floats two_to_the(Floats x) {
  const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
  const Floats high = 5.55073375e-2f + f * (9.67151264e-3f + f * 1.32647272e-3f);
  const Floats power = 1.f + f * (6.93146978e-1f + f * (2.40222421e-1f + f * high));
  return Floats(Bits(power) + (Bits(rounded) << 23));
}

RK_HD float total(Floats v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

// Lane k of the result is the sum of the lanes of vectors[k].
RK_HD Floats totals(const Floats* vectors) {
  const auto pairs = [](Floats a, Floats b) {
    return Floats{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
           Floats{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
  };
  const Floats a = pairs(pairs(vectors[0], vectors[1]), pairs(vectors[2], vectors[3]));
  const Floats b = pairs(pairs(vectors[4], vectors[5]), pairs(vectors[6], vectors[7]));
  return Floats{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
         Floats{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

}  // namespace rk
