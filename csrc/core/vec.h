// Small vectors, matrices and quaternions, on any number type of real.h.
#pragma once

#include "core/real.h"

namespace rk {

template <class T>
struct Vec2 {
  T x, y;
};

template <class T>
struct Vec3 {
  T x, y, z;

  RK_HD Vec3 operator+(const Vec3& o) const { return {x + o.x, y + o.y, z + o.z}; }
  RK_HD Vec3 operator-(const Vec3& o) const { return {x - o.x, y - o.y, z - o.z}; }
  RK_HD Vec3 operator*(const Vec3& o) const { return {x * o.x, y * o.y, z * o.z}; }
  RK_HD Vec3 operator*(T factor) const { return {x * factor, y * factor, z * factor}; }
  RK_HD void operator+=(const Vec3& o) { *this = *this + o; }
};

using Float3 = Vec3<float>;

RK_HD Float3 load3(const float* from) { return {from[0], from[1], from[2]}; }
RK_HD void store3(float* to, const Float3& value) { to[0] = value.x, to[1] = value.y, to[2] = value.z; }

template <class T>
RK_HD Vec3<T> broadcast(const Float3& v) {
  return {broadcast<T>(v.x), broadcast<T>(v.y), broadcast<T>(v.z)};
}

template <class T>
RK_HD T dot(const Vec3<T>& a, const Vec3<T>& b) {
  return a.x * b.x + a.y * b.y + a.z * b.z;
}

template <class T>
RK_HD Vec3<T> cross(const Vec3<T>& a, const Vec3<T>& b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

#ifndef __CUDACC__
// 3D points as a structure of arrays, so that eight of them load as vectors.
template <int Size>
struct Vec3SoA {
  alignas(sizeof(VFloat)) float x[Size], y[Size], z[Size];

  Float3 get(int k) const { return {x[k], y[k], z[k]}; }
  void set(int k, const Float3& p) { x[k] = p.x, y[k] = p.y, z[k] = p.z; }
  Vec3<VFloat> lanes(int first = 0) const { return {load(x + first), load(y + first), load(z + first)}; }
};
#endif

// Matrices are row-major: x, y and z are the rows.
template <class T>
struct Mat23 {
  Vec3<T> x, y;
};

template <class T>
struct Mat33 {
  Vec3<T> x, y, z;

  RK_HD Vec3<T> matvec(const Vec3<T>& v) const { return {dot(x, v), dot(y, v), dot(z, v)}; }
  RK_HD Vec3<T> transposed_matvec(const Vec3<T>& v) const { return x * v.x + y * v.y + z * v.z; }
  // The cofactors over the determinant.
  RK_HD Mat33 inverse_transpose() const {
    const Vec3<T> first = cross(y, z);
    const T factor = 1.f / dot(x, first);
    return {first * factor, cross(z, x) * factor, cross(x, y) * factor};
  }
  RK_HD void add_outer(const Vec3<T>& column, const Vec3<T>& row) {
    x += row * column.x, y += row * column.y, z += row * column.z;
  }
};

// A rotation, as a quaternion of any length but zero.
template <class T>
struct Quaternion {
  T w;
  Vec3<T> v;

  RK_HD Quaternion inverse() const { return {-w, v}; }

  RK_HD Vec3<T> rotate(const Vec3<T>& p) const {
    const Vec3<T> side = cross(v, p) * twice_inverse_square();
    return p + side * w + cross(v, side);
  }

  // The quaternion's gradient, from that of a small rotation vector ω in the rotated axes, which makes q into
  // q (1, ω / 2).
  RK_HD Quaternion rotvec_vjp(const Vec3<T>& grad_rotvec) const {
    const Vec3<T> scaled = grad_rotvec * twice_inverse_square();
    return {-dot(v, scaled), scaled * w + cross(v, scaled)};
  }

 private:
  RK_HD T twice_inverse_square() const { return 2.f / (w * w + dot(v, v)); }
};

}  // namespace rk
