// The L1 and squared L2 distances in any dimension, and how a search ranks points by them.
//
// Terms are summed in the order of the axes and rounded as in math.h, so a k-d tree and brute force find the
// same neighbours.
#pragma once

#include "core/real.h"
#include "pointops/math.h"

namespace rk::pointops {

constexpr int kL1 = 1, kL2 = 2;

// One axis's term of a distance. Adding it to a sum that starts at +0 clears the sign of a zero.
template <class T>
RK_HD T add_axis(int norm, T sum, T offset) {
  return ieee_add(sum, norm == kL1 ? vabs(offset) : ieee_square(offset));
}

// The gradient of that term's offset. That of L1 is zero at zero, as for torch.abs.
RK_HD float add_axis_vjp(int norm, float offset, float grad) {
  return grad * (norm == kL1 ? float((offset > 0.f) - (offset < 0.f)) : 2.f * offset);
}

// The offset from p to the nearest point of an AABB. It is infinite for an empty one.
template <class T>
RK_HD Vec3<T> offset_to_box(const Vec3<T>& low, const Vec3<T>& high, const Float3& p) {
  const auto gap = [](T low, T high, float p) { return clamp(broadcast<T>(p), low, high) - p; };
  return {gap(low.x, high.x, p.x), gap(low.y, high.y, p.y), gap(low.z, high.z, p.z)};
}

template <class T>
RK_HD Vec3<T> offset_to_point(const Vec3<T>& point, const Float3& p) {
  return {point.x - p.x, point.y - p.y, point.z - p.z};
}

// A search finds the k smallest of the keys near_key(rank, index). A point whose rank is NaN is never found.
// The rank of an AABB is at most that of any point inside it.
struct Metric {
  int norm;
  // A ball query gives all points inside the ball the same rank, so it finds those of the lowest indices.
  bool ball;
  float radius2;

  template <class T>
  RK_HD T rank(const Vec3<T>& offset) const {
    const T distance = add_axis(norm, add_axis(norm, add_axis(norm, T{}, offset.x), offset.y), offset.z);
    if (!ball) return distance;
    return distance < radius2 ? T{} : broadcast<T>(uint_as_float(kNanBits));
  }
};

// The Metric of a Euclidean kNN, known at compile time.
struct Euclidean {
  static constexpr bool ball = false;

  template <class T>
  RK_HD T rank(const Vec3<T>& offset) const {
    return squared_length(offset);
  }
};

}  // namespace rk::pointops
