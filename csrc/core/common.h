// What every kernel uses, on either device.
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

// 1.5 · 2^23. Adding it rounds a float under 2^22 to a whole number, which is left in the low bits.
constexpr float kRounder = 12582912.f;

// Comparisons, because fminf and fmaxf are library calls on the CPU. A NaN in `a` yields `b`.
template <class T>
RK_HD T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
RK_HD T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
RK_HD T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

RK_HD int ceil_div(int64_t a, int b) { return int((a + b - 1) / b); }
RK_HD bool is_finite(float value) { return value - value == 0.f; }

RK_HD uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}
RK_HD float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// The k-th of a few places in [0, size) that stand for all. Steps of the golden ratio fall in with no period
// of the input.
RK_HD uint64_t scattered(int k, int size) { return uint64_t(uint32_t(k) * 0x9e3779b9u) * size >> 32; }

// The first place in sorted values that holds more than `bound`, or `count` if none does.
template <class T>
RK_HD int first_above(const T* sorted, int count, T bound) {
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

// Pixels along one axis, both ends included.
struct Span {
  int first, last;
};

// The whole numbers from `low` to `high`, kept inside `limits`. Any float is safe to pass.
template <class Real>
RK_HD Span span_between(Real low, Real high, Span limits) {
  return {int(std::ceil(clamp(low, Real(limits.first), Real(limits.last + 1)))),
          int(std::floor(clamp(high, Real(limits.first - 1), Real(limits.last))))};
}

template <class Real>
RK_HD Span span_around(Real centre, Real half, Span limits) {
  return span_between(centre - half, centre + half, limits);
}

// A rectangle of pixels, edges included.
struct alignas(16) Box {
  int left, top, right, bottom;

  RK_HD static Box none() { return {0, 0, -1, -1}; }
  RK_HD static Box of_size(int width, int height) { return {0, 0, width - 1, height - 1}; }
  RK_HD int width() const { return right - left + 1; }
  RK_HD int height() const { return bottom - top + 1; }
  RK_HD bool empty() const { return right < left || bottom < top; }
  RK_HD Box moved(int dx, int dy) const { return {left + dx, top + dy, right + dx, bottom + dy}; }
  RK_HD bool touches(const Box& other) const {
    return (left <= other.right) & (other.left <= right) & (top <= other.bottom) & (other.top <= bottom);
  }
  RK_HD Box within(const Box& other) const {
    return {greater(left, other.left), greater(top, other.top), lesser(right, other.right),
            lesser(bottom, other.bottom)};
  }
};

// Calls body(value) with a compile-time constant, which is held within Least and Most.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int Least, int Most, class Body>
RK_HD auto with_constant(int value, const Body& body) {
  if constexpr (Most > Least) {
    if (value < Most) return with_constant<Least, Most - 1>(value, body);
  }
  return body(std::integral_constant<int, Most>{});
}

}  // namespace rk
