// Four floats that go through the same arithmetic, such as a voxel's channels or a point's axes. That is one
// vector register on the CPU. On the GPU it is four numbers, and an unused one costs nothing.
#pragma once

#include "core/vec.h"

namespace rk {

#ifdef __CUDACC__

struct alignas(16) Quad {
  float lanes[4];

  RK_HD float& operator[](int k) { return lanes[k]; }
  RK_HD float operator[](int k) const { return lanes[k]; }
};

template <class Lane>
RK_HD Quad quad_of(Lane lane) {
  return {lane(0), lane(1), lane(2), lane(3)};
}

RK_HD Quad operator+(Quad a, Quad b) {
  return quad_of([&](int k) { return a[k] + b[k]; });
}
RK_HD Quad operator-(Quad a, Quad b) {
  return quad_of([&](int k) { return a[k] - b[k]; });
}
RK_HD Quad operator*(Quad a, Quad b) {
  return quad_of([&](int k) { return a[k] * b[k]; });
}
RK_HD Quad operator+(Quad a, float b) { return a + Quad{b, b, b, b}; }
RK_HD Quad operator-(Quad a, float b) { return a - Quad{b, b, b, b}; }
RK_HD Quad operator-(float a, Quad b) { return Quad{a, a, a, a} - b; }
RK_HD Quad operator*(Quad a, float b) { return a * Quad{b, b, b, b}; }
RK_HD Quad operator/(float a, Quad b) {
  return quad_of([&](int k) { return a / b[k]; });
}
RK_HD void operator+=(Quad& a, Quad b) { a = a + b; }

RK_HD Quad lesser(Quad a, Quad b) {
  return quad_of([&](int k) { return fminf(a[k], b[k]); });
}
RK_HD Quad greater(Quad a, Quad b) {
  return quad_of([&](int k) { return fmaxf(a[k], b[k]); });
}
RK_HD Quad magnitude(Quad a) {
  return quad_of([&](int k) { return fabsf(a[k]); });
}
RK_HD Quad binary_log(Quad a) {
  return quad_of([&](int k) { return binary_log(a[k]); });
}
RK_HD Quad two_to_the(Quad a) {
  return quad_of([&](int k) { return two_to_the(a[k]); });
}

RK_HD Quad if_under(Quad a, Quad bound, Quad then, Quad otherwise) {
  return quad_of([&](int k) { return a[k] < bound[k] ? then[k] : otherwise[k]; });
}

struct WholeQuad {
  int lanes[4];

  RK_HD int operator[](int k) const { return lanes[k]; }
};

RK_HD WholeQuad truncated(Quad a) { return {int(a[0]), int(a[1]), int(a[2]), int(a[3])}; }
RK_HD Quad as_floats(WholeQuad a) {
  return quad_of([&](int k) { return float(a[k]); });
}

// From an address that is a multiple of 16, in memory that the kernel does not write.
RK_HD Quad load_quad(const float* from) {
#ifdef __CUDA_ARCH__
  const float4 value = __ldg(reinterpret_cast<const float4*>(from));
  return {value.x, value.y, value.z, value.w};
#else
  return {from[0], from[1], from[2], from[3]};
#endif
}

#else

using Quad = float __attribute__((vector_size(4 * sizeof(float))));
using WholeQuad = int __attribute__((vector_size(sizeof(Quad))));

template <class Function>
RK_HD Quad through_eight(Quad a, Function function) {
  const Floats result = function(Floats{a[0], a[1], a[2], a[3], a[0], a[1], a[2], a[3]});
  return Quad{result[0], result[1], result[2], result[3]};
}

RK_HD Quad binary_log(Quad a) {
  return through_eight(a, [](Floats x) { return binary_log(x); });
}
RK_HD Quad two_to_the(Quad a) {
  return through_eight(a, [](Floats x) { return two_to_the(x); });
}
RK_HD Quad if_under(Quad a, Quad bound, Quad then, Quad otherwise) { return a < bound ? then : otherwise; }
RK_HD WholeQuad truncated(Quad a) { return __builtin_convertvector(a, WholeQuad); }
RK_HD Quad as_floats(WholeQuad a) { return __builtin_convertvector(a, Quad); }

RK_HD Quad load_quad(const float* from) {
  Quad value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

#endif

RK_HD Quad all_of(float value) { return Quad{value, value, value, value}; }
RK_HD Quad quad(const Float3& v, float last = 0.f) { return Quad{v.x, v.y, v.z, last}; }
RK_HD Float3 first_three(Quad a) { return {a[0], a[1], a[2]}; }
RK_HD float sum_of_three(Quad a) { return a[0] + a[1] + a[2]; }
RK_HD float sum_of_four(Quad a) { return (a[0] + a[1]) + (a[2] + a[3]); }

RK_HD Quad with_last(Quad a, float last) {
  a[3] = last;
  return a;
}

}  // namespace rk
