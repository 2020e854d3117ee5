// The ray through a place in the picture: the inverse of `land` in camera.h.
//
// It is one vector in the camera's axes. That is its direction, of length one, unless the camera is
// orthographic: then all directions are +z, and it is the ray's origin.
#pragma once

#include "core/camera.h"

namespace rk {

// Under this angle from a fisheye's axis, sin θ / θ is 1.
constexpr float kOnAxis = 1e-6f;

// The place less the principal point, in focal lengths.
template <class T>
RK_HD Vec2<T> normalized(const Camera<float>& camera, T x, T y) {
  return {(x - camera.principal.x) / camera.focal.x, (y - camera.principal.y) / camera.focal.y};
}

// A fisheye's picture ends where it looks straight back.
template <class T>
RK_HD auto has_ray(Lens lens, const Vec2<T>& n) {
  return n.x * n.x + n.y * n.y <= (lens == Lens::kFisheye ? kPi * kPi : INFINITY);
}

template <class T>
RK_HD Vec3<T> ray_through(Lens lens, const Vec2<T>& n) {
  if (lens == Lens::kOrtho) return {n.x, n.y, T{}};
  const T square = n.x * n.x + n.y * n.y;
  if (lens == Lens::kPinhole) {
    const T z = 1.f / square_root(square + 1.f);
    return {n.x * z, n.y * z, z};
  }
  const T angle = greater(square_root(square), uniform<T>(kOnAxis)), sinc = sine(angle) / angle;
  return {n.x * sinc, n.y * sinc, cosine(angle)};
}

// Returns the gradient of `n`.
template <class T>
RK_HD Vec2<T> ray_through_vjp(Lens lens, const Vec2<T>& n, const Vec3<T>& ray, const Vec3<T>& grad) {
  if (lens == Lens::kOrtho) return {grad.x, grad.y};
  if (lens == Lens::kPinhole) {
    const Vec3<T> across = grad - ray * dot(grad, ray);
    return {across.x * ray.z, across.y * ray.z};
  }
  // With θ = |n|, the derivative of sin θ / θ is n (cos θ - sin θ / θ) / θ²,
  // and that of cos θ is -n sin θ / θ.
  const T square = n.x * n.x + n.y * n.y;
  const auto central = square < kOnAxis * kOnAxis;
  const T sinc = central ? uniform<T>(1.f) : (ray.x * n.x + ray.y * n.y) / square;
  const T bend = central ? T{} : (ray.z - sinc) / square;
  const T radial = (grad.x * n.x + grad.y * n.y) * bend - grad.z * sinc;
  return {grad.x * sinc + n.x * radial, grad.y * sinc + n.y * radial};
}

}  // namespace rk
