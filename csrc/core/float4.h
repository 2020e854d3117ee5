// Float4: four floats with elementwise arithmetic, such as a voxel's channels or a point's coordinates. That
// is one vector register on the CPU. On the GPU it is four scalars, and an unused one costs nothing.
#pragma once

#include "core/vec.h"

namespace rk {

#ifdef __CUDACC__

struct alignas(16) Float4 {
  float lanes[4];

  RK_HD float& operator[](int k) { return lanes[k]; }
  RK_HD float operator[](int k) const { return lanes[k]; }
};

template <class Lane>
RK_HD Float4 generate_float4(Lane lane) {
  return {lane(0), lane(1), lane(2), lane(3)};
}

RK_HD Float4 operator+(Float4 a, Float4 b) {
  return generate_float4([&](int k) { return a[k] + b[k]; });
}
RK_HD Float4 operator-(Float4 a, Float4 b) {
  return generate_float4([&](int k) { return a[k] - b[k]; });
}
RK_HD Float4 operator*(Float4 a, Float4 b) {
  return generate_float4([&](int k) { return a[k] * b[k]; });
}
RK_HD Float4 operator+(Float4 a, float b) { return a + Float4{b, b, b, b}; }
RK_HD Float4 operator-(Float4 a, float b) { return a - Float4{b, b, b, b}; }
RK_HD Float4 operator-(float a, Float4 b) { return Float4{a, a, a, a} - b; }
RK_HD Float4 operator*(Float4 a, float b) { return a * Float4{b, b, b, b}; }
RK_HD Float4 operator/(float a, Float4 b) {
  return generate_float4([&](int k) { return a / b[k]; });
}
RK_HD void operator+=(Float4& a, Float4 b) { a = a + b; }

RK_HD Float4 vmin(Float4 a, Float4 b) {
  return generate_float4([&](int k) { return fminf(a[k], b[k]); });
}
RK_HD Float4 vmax(Float4 a, Float4 b) {
  return generate_float4([&](int k) { return fmaxf(a[k], b[k]); });
}
RK_HD Float4 vabs(Float4 a) {
  return generate_float4([&](int k) { return fabsf(a[k]); });
}
RK_HD Float4 vlog2(Float4 a) {
  return generate_float4([&](int k) { return vlog2(a[k]); });
}
RK_HD Float4 vexp2(Float4 a) {
  return generate_float4([&](int k) { return vexp2(a[k]); });
}

RK_HD Float4 select_less(Float4 a, Float4 bound, Float4 then, Float4 otherwise) {
  return generate_float4([&](int k) { return a[k] < bound[k] ? then[k] : otherwise[k]; });
}

struct Int4 {
  int lanes[4];

  RK_HD int operator[](int k) const { return lanes[k]; }
};

RK_HD Int4 truncate_to_int4(Float4 a) { return {int(a[0]), int(a[1]), int(a[2]), int(a[3])}; }
RK_HD Float4 int4_to_float4(Int4 a) {
  return generate_float4([&](int k) { return float(a[k]); });
}

// Loads through the read-only cache: `from` is 16-byte aligned, and the kernel must not write it.
RK_HD Float4 load_float4(const float* from) {
#ifdef __CUDA_ARCH__
  const float4 value = __ldg(reinterpret_cast<const float4*>(from));
  return {value.x, value.y, value.z, value.w};
#else
  return {from[0], from[1], from[2], from[3]};
#endif
}

#else

using Float4 = float __attribute__((vector_size(4 * sizeof(float))));
using Int4 = int __attribute__((vector_size(sizeof(Float4))));

template <class Function>
RK_HD Float4 via_vfloat(Float4 a, Function function) {
  const VFloat result = function(VFloat{a[0], a[1], a[2], a[3], a[0], a[1], a[2], a[3]});
  return Float4{result[0], result[1], result[2], result[3]};
}

RK_HD Float4 vlog2(Float4 a) {
  return via_vfloat(a, [](VFloat x) { return vlog2(x); });
}
RK_HD Float4 vexp2(Float4 a) {
  return via_vfloat(a, [](VFloat x) { return vexp2(x); });
}
RK_HD Float4 select_less(Float4 a, Float4 bound, Float4 then, Float4 otherwise) {
  return a < bound ? then : otherwise;
}
RK_HD Int4 truncate_to_int4(Float4 a) { return __builtin_convertvector(a, Int4); }
RK_HD Float4 int4_to_float4(Int4 a) { return __builtin_convertvector(a, Float4); }

RK_HD Float4 load_float4(const float* from) {
  Float4 value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

#endif

RK_HD Float4 broadcast4(float value) { return Float4{value, value, value, value}; }
RK_HD Float4 to_float4(const Float3& v, float last = 0.f) { return Float4{v.x, v.y, v.z, last}; }
RK_HD Float3 xyz(Float4 a) { return {a[0], a[1], a[2]}; }
RK_HD float sum_xyz(Float4 a) { return a[0] + a[1] + a[2]; }
RK_HD float sum_xyzw(Float4 a) { return (a[0] + a[1]) + (a[2] + a[3]); }

RK_HD Float4 with_w(Float4 a, float last) {
  a[3] = last;
  return a;
}

}  // namespace rk
