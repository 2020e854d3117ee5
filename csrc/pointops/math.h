// Squared distances for kNN and farthest point sampling, and the 64-bit keys that rank points by them.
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
constexpr uint32_t kNoIndex = ~0u;

// A point and its row. One that is not finite is stored as three NaNs, which fail every comparison of
// distances and extend no AABB.
struct alignas(16) Point {
  Float3 position;
  uint32_t index;

  RK_HD static Point none(uint32_t index = kNoIndex) {
    const float nan = uint_as_float(kNanBits);
    return {{nan, nan, nan}, index};
  }
  RK_HD static Point read(const float* positions, int row) {
    const float* p = positions + int64_t(row) * 3;
    const bool finite = int(is_finite(p[0])) & is_finite(p[1]) & is_finite(p[2]);  // with no branch
    return finite ? Point{{p[0], p[1], p[2]}, uint32_t(row)} : none(row);
  }
  RK_HD bool valid() const { return position.x == position.x; }
};

template <class T>
RK_HD T component(const Vec3<T>& v, int axis) {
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
RK_HD float ieee_add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
RK_HD float ieee_sqrt(float a) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(a));
  return a;
}
#else
// ieee_cpu.h keeps the compiler from fusing these.
template <class T>
RK_HD T ieee_square(T a) {
  return a * a;
}
template <class T>
RK_HD T ieee_add(T a, T b) {
  return a + b;
}
RK_HD float ieee_sqrt(float a) { return std::sqrt(a); }
#endif

template <class T>
RK_HD T squared_length(const Vec3<T>& v) {
  return ieee_add(ieee_add(ieee_square(v.x), ieee_square(v.y)), ieee_square(v.z));
}

template <class T>
RK_HD T squared_distance(const Vec3<T>& a, const Float3& b) {
  return squared_length<T>({a.x - b.x, a.y - b.y, a.z - b.z});
}

// The squared distance from p to an AABB. An empty one runs from +inf to -inf, and is infinitely far.
template <class T>
RK_HD T squared_distance_to_box(const Vec3<T>& low, const Vec3<T>& high, const Float3& p) {
  const auto gap = [](T low, T high, float p) { return vmax(vmax(low - p, p - high), T{}); };
  return squared_length<T>({gap(low.x, high.x, p.x), gap(low.y, high.y, p.y), gap(low.z, high.z, p.z)});
}

// A squared distance in the high half and an index in the low. The bits of non-negative floats order as the
// floats do, with NaN last.
using Key = uint64_t;
RK_HD uint32_t key_distance_bits(Key key) { return uint32_t(key >> 32); }
RK_HD float key_distance(Key key) { return uint_as_float(key_distance_bits(key)); }

// kNN's key: the nearest point has the smallest, and a tie goes to the lowest index.
RK_HD Key near_key(float dist2, uint32_t index) { return Key(float_as_uint(dist2)) << 32 | index; }
RK_HD uint32_t near_index(Key key) { return uint32_t(key); }
constexpr Key kNoNeighbor = Key(kInfinityBits) << 32 | kNoIndex;

// FPS's key: the farthest point has the greatest, and a tie goes to the lowest index.
RK_HD Key far_key(float dist2, uint32_t index) { return near_key(dist2, ~index); }
RK_HD uint32_t far_index(Key key) { return ~uint32_t(key); }
// Keys under this one are at distance zero.
constexpr Key kMinPositiveKey = Key(1) << 32;

// Before the first sample all points are infinitely far, so the first valid one is picked.
RK_HD float initial_distance(const Point& point) { return point.valid() ? kInfinity : 0.f; }
RK_HD Key initial_far_key(uint32_t min_index) {
  return min_index == kNoIndex ? 0 : far_key(kInfinity, min_index);
}

// The inverse of float_to_sort_key.
RK_HD float sort_key_to_float(uint32_t key) { return uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

}  // namespace rk::pointops
