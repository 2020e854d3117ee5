// Eight-lane SIMD in the compiler's vector types: AVX2 where threads.h finds it, and the baseline instruction
// set elsewhere.
#pragma once

#include "core/common.h"

namespace rk {

constexpr int kLanes = 8;
using VFloat = float __attribute__((vector_size(kLanes * sizeof(float))));
using VInt = int __attribute__((vector_size(kLanes * sizeof(int))));
using VUint = unsigned __attribute__((vector_size(sizeof(VFloat))));
using VUint64 = uint64_t __attribute__((vector_size(sizeof(VFloat))));
constexpr VFloat kLaneIndex = {0, 1, 2, 3, 4, 5, 6, 7};

// `value` in every lane. A shuffle stays one instruction, whereas GCC builds a returned vector of eight equal
// values lane by lane.
RK_HD VFloat broadcast(float value) {
#if defined(__clang__) || defined(__CUDACC__)
  return value - VFloat{};
#else
  return __builtin_shuffle(VFloat{value}, VInt{});
#endif
}

RK_HD VFloat load(const float* from) {
  VFloat value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
RK_HD void store(float* to, VFloat value) { std::memcpy(to, &value, sizeof value); }

// `value` in the lanes where the mask is set, and zero in the others, even if `value` is NaN there.
RK_HD VFloat zero_unless(VInt mask, VFloat value) { return VFloat(VInt(value) & mask); }

// A bit for each of the first `count` lanes in which the mask is set.
RK_HD unsigned movemask(VInt mask, int count = kLanes) {
  const VInt bits = mask & VInt{1, 2, 4, 8, 16, 32, 64, 128};
  const VUint64 longs = VUint64(bits);
  const uint64_t halves = (longs[0] | longs[1]) | (longs[2] | longs[3]);
  return unsigned(halves | halves >> 32) & ((1u << count) - 1);
}

template <class Visit>
RK_HD void for_each_bit(unsigned bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// 2^f for f in [-0.5, 0.5], to a relative 2e-7: a minimax polynomial.
template <class V>
RK_HD V exp2_polynomial(V f) {
  const V high = 5.55073375e-2f + f * (9.67151264e-3f + f * 1.32647272e-3f);
  return 1.f + f * (6.93146978e-1f + f * (2.40222421e-1f + f * high));
}

// 2^x for x in [-126, 127]. The rounded x is shifted into the exponent.
RK_HD VFloat vexp2(VFloat x) {
  const VFloat rounded = x + kRoundingMagic;
  return VFloat(VUint(exp2_polynomial(x - (rounded - kRoundingMagic))) + (VUint(rounded) << 23));
}

// A vector of eight lanes with the same sum; see simd16.h.
RK_HD VFloat fold_to_8(VFloat v) { return v; }

// Whether the mask is set in every lane.
RK_HD bool all_lanes(VInt mask) { return !movemask(~mask); }

// The sum of the lanes, in a fixed order.
RK_HD float reduce_add(VFloat v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

// Lane k of the result is the sum of the lanes of vectors[k].
RK_HD VFloat transpose_reduce_add(const VFloat* vectors) {
  const auto hadd = [](VFloat a, VFloat b) {
    return VFloat{a[0], a[2], b[0], b[2], a[4], a[6], b[4], b[6]} +
           VFloat{a[1], a[3], b[1], b[3], a[5], a[7], b[5], b[7]};
  };
  const VFloat a = hadd(hadd(vectors[0], vectors[1]), hadd(vectors[2], vectors[3]));
  const VFloat b = hadd(hadd(vectors[4], vectors[5]), hadd(vectors[6], vectors[7]));
  return VFloat{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]} +
         VFloat{a[4], a[5], a[6], a[7], b[4], b[5], b[6], b[7]};
}

}  // namespace rk
