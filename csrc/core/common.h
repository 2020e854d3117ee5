// Scalar helpers, pixel spans and pixel boxes that every kernel uses, on either device.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/arena.h"
#include "core/device.h"

#ifdef __CUDACC__
#define RK_HD __host__ __device__ __forceinline__
#else
#define RK_HD inline __attribute__((always_inline))
#endif

namespace rk {

constexpr float kLn2 = 0.69314718056f, kPi = 3.14159265359f;

// 1.5 · 2^23. Adding it rounds a float under 2^22 to an integer, which is left in the low bits.
constexpr float kRoundingMagic = 12582912.f;

// min and max for scalars and SIMD vectors. They are comparisons, because fminf and fmaxf are library calls
// on the CPU, so a NaN in either argument yields `b`. The v keeps them, and the functions of real.h, out of
// the overload sets of CUDA's and libc's globals, which treat NaN differently.
template <class T>
RK_HD T vmin(T a, T b) {
  return a < b ? a : b;
}
template <class T>
RK_HD T vmax(T a, T b) {
  return a > b ? a : b;
}
template <class T>
RK_HD T clamp(T value, T low, T high) {
  return vmin(vmax(value, low), high);
}

RK_HD int ceil_div(int64_t a, int b) { return int((a + b - 1) / b); }
RK_HD bool is_finite(float value) { return value - value == 0.f; }

RK_HD uint32_t float_as_uint(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}
RK_HD float uint_as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The k-th low-discrepancy sample of [0, size). Golden-ratio steps alias with no period of the input.
RK_HD uint64_t golden_ratio_sample(int k, int size) {
  return uint64_t(uint32_t(k) * 0x9e3779b9u) * size >> 32;
}

// The index of the first sorted value above `bound`, or `count` if there is none.
template <class T>
RK_HD int upper_bound(const T* sorted, int count, T bound) {
  int low = 0, high = count;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (sorted[middle] > bound) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// A range of pixels along one axis, both ends included.
struct Span {
  int first, last;
};

// The integers from `low` to `high`, clamped to `limits`. Any float is safe to pass.
template <class Real>
RK_HD Span span_from_bounds(Real low, Real high, Span limits) {
  return {int(std::ceil(clamp(low, Real(limits.first), Real(limits.last + 1)))),
          int(std::floor(clamp(high, Real(limits.first - 1), Real(limits.last))))};
}

template <class Real>
RK_HD Span span_around(Real center, Real half, Span limits) {
  return span_from_bounds(center - half, center + half, limits);
}

// A rectangle of pixels, edges included.
struct alignas(16) PixelBox {
  int left, top, right, bottom;

  RK_HD static PixelBox none() { return {0, 0, -1, -1}; }
  RK_HD static PixelBox from_size(int width, int height) { return {0, 0, width - 1, height - 1}; }
  RK_HD int width() const { return right - left + 1; }
  RK_HD int height() const { return bottom - top + 1; }
  RK_HD bool empty() const { return right < left || bottom < top; }
  RK_HD PixelBox translated(int dx, int dy) const { return {left + dx, top + dy, right + dx, bottom + dy}; }
  RK_HD bool overlaps(const PixelBox& other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) & (other.top <= bottom);
  }
  RK_HD PixelBox clipped_to(const PixelBox& other) const {
    return {vmax(left, other.left), vmax(top, other.top), vmin(right, other.right),
            vmin(bottom, other.bottom)};
  }
};

// Calls body(value) with `value` as a compile-time constant, clamped to [Min, Max].
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int Min, int Max, class Body>
RK_HD auto with_constant(int value, const Body& body) {
  if constexpr (Max > Min) {
    if (value < Max) return with_constant<Min, Max - 1>(value, body);
  }
  return body(std::integral_constant<int, Max>{});
}

}  // namespace rk
