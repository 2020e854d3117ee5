// Distances, and the keys that rank points by them.
//
// Every operation here is rounded once, as IEEE 754 has it: no fused multiply-add, and no flush of small
// squares to zero. So both devices get the same bits, and as rounding is monotonic, the distance to a box
// never exceeds that to a point inside it. A search that prunes by boxes is therefore exact, ties included,
// and its result does not depend on the shape of the tree.
#pragma once

#include <limits>

#include "core/radix_sort.h"
#include "core/vec.h"

namespace rk::pointops {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr uint32_t kInfinityBits = 0x7f800000, kNanBits = 0x7fffffff;

// The index of no point: above all others, and -1 as an int.
constexpr uint32_t kNone = ~0u;

// One that is not finite is kept as three NaNs, which are at no distance from anything and in no box.
struct alignas(16) Point {
  Float3 at;
  uint32_t index;

  RK_HD static Point none(uint32_t index = kNone) {
    const float nan = uint_as_float(kNanBits);
    return {{nan, nan, nan}, index};
  }
  RK_HD static Point read(const float* positions, int row) {
    const float* p = positions + int64_t(row) * 3;
    const bool finite = int(is_finite(p[0])) & is_finite(p[1]) & is_finite(p[2]);  // with no branch
    return finite ? Point{{p[0], p[1], p[2]}, uint32_t(row)} : none(row);
  }
  RK_HD bool usable() const { return at.x == at.x; }
};

template <class T>
RK_HD T along(const Vec3<T>& v, int axis) {
  return axis == 0 ? v.x : axis == 1 ? v.y : v.z;
}

RK_HD int widest_axis(const Float3& low, const Float3& high) {
  const Float3 size = high - low;
  return size.x >= size.y && size.x >= size.z ? 0 : size.y >= size.z ? 1 : 2;
}

// Under --use_fast_math even __fmul_rn flushes to zero, so the instructions are spelled out.
#ifdef __CUDA_ARCH__
RK_HD float ieee_square(float a) {
  asm("mul.rn.f32 %0, %0, %0;" : "+f"(a));
  return a;
}
RK_HD float ieee_sum(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RK_HD float ieee_root(float a) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
  return a;
}
#else
// exact_cpu.h keeps the compiler from fusing these.
template <class T>
RK_HD T ieee_square(T a) {
  return a * a;
}
template <class T>
RK_HD T ieee_sum(T a, T b) {
  return a + b;
}
RK_HD float ieee_root(float a) { return std::sqrt(a); }
#endif

template <class T>
RK_HD T squared_length(const Vec3<T>& v) {
  return ieee_sum(ieee_sum(ieee_square(v.x), ieee_square(v.y)), ieee_square(v.z));
}

template <class T>
RK_HD T squared_distance(const Vec3<T>& a, const Float3& b) {
  return squared_length<T>({a.x - b.x, a.y - b.y, a.z - b.z});
}

// From p to a box. An empty box runs from +inf to -inf, and is infinitely far.
template <class T>
RK_HD T squared_gap(const Vec3<T>& low, const Vec3<T>& high, const Float3& p) {
  const auto gap = [](T low, T high, float p) { return vmax(vmax(low - p, p - high), T{}); };
  return squared_length<T>({gap(low.x, high.x, p.x), gap(low.y, high.y, p.y), gap(low.z, high.z, p.z)});
}

// A squared distance over an index. The bits of floats that are not negative rise as they do, with NaN last.
using Key = uint64_t;
RK_HD uint32_t distance_bits(Key key) { return uint32_t(key >> 32); }
RK_HD float distance_of(Key key) { return uint_as_float(distance_bits(key)); }

// The nearest point has the least key, and in a tie the lowest index has.
RK_HD Key near_key(float squared, uint32_t index) { return Key(float_as_uint(squared)) << 32 | index; }
RK_HD uint32_t near_index(Key key) { return uint32_t(key); }
constexpr Key kNoNeighbor = Key(kInfinityBits) << 32 | kNone;

// The farthest point has the greatest key, and in a tie the lowest index has.
RK_HD Key far_key(float squared, uint32_t index) { return near_key(squared, ~index); }
RK_HD uint32_t far_index(Key key) { return ~uint32_t(key); }
// Keys under this one are at distance zero.
constexpr Key kMinApart = Key(1) << 32;

// Before the first sample all points are infinitely far, so the first usable one is picked.
RK_HD float first_distance(const Point& point) { return point.usable() ? kInfinity : 0.f; }
RK_HD Key first_far_key(uint32_t lowest_index) {
  return lowest_index == kNone ? 0 : far_key(kInfinity, lowest_index);
}

// The inverse of float_to_sort_key.
RK_HD float ordered_value(uint32_t key) { return uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

}  // namespace rk::pointops
