// Camera rays: the ray through a point of the image, which inverts `project_point` in camera.h.
//
// A ray is one vector in camera space. That is its unit direction, unless the camera is orthographic: then
// all directions are +z, and it is the ray's origin.
#pragma once

#include "core/camera.h"

namespace rk {

// The angle from a fisheye's axis under which sin θ / θ is 1.
constexpr float kOnAxis = 1e-6f;

// Normalised image coordinates: the offset from the principal point, in focal lengths.
template <class T>
RK_HD Vec2<T> normalized_coords(const Camera<float>& camera, T x, T y) {
  return {(x - camera.principal.x) / camera.focal.x, (y - camera.principal.y) / camera.focal.y};
}

// Whether normalised coordinates have a ray. A fisheye's image ends where it looks straight back.
template <class T>
RK_HD auto has_ray(CameraModel camera_model, const Vec2<T>& n) {
  return n.x * n.x + n.y * n.y <= (camera_model == CameraModel::kFisheye ? kPi * kPi : INFINITY);
}

// The ray through the normalised image coordinates `n`.
template <class T>
RK_HD Vec3<T> pixel_ray(CameraModel camera_model, const Vec2<T>& n) {
  if (camera_model == CameraModel::kOrtho) return {n.x, n.y, T{}};
  const T r2 = n.x * n.x + n.y * n.y;
  if (camera_model == CameraModel::kPinhole) {
    const T z = 1.f / vsqrt(r2 + 1.f);
    return {n.x * z, n.y * z, z};
  }
  const T angle = vmax(vsqrt(r2), broadcast<T>(kOnAxis)), sinc = vsin(angle) / angle;
  return {n.x * sinc, n.y * sinc, vcos(angle)};
}

// Returns the gradient of `n`.
template <class T>
RK_HD Vec2<T> pixel_ray_vjp(CameraModel camera_model, const Vec2<T>& n, const Vec3<T>& ray,
                            const Vec3<T>& grad) {
  if (camera_model == CameraModel::kOrtho) return {grad.x, grad.y};
  if (camera_model == CameraModel::kPinhole) {
    const Vec3<T> tangential = grad - ray * dot(grad, ray);
    return {tangential.x * ray.z, tangential.y * ray.z};
  }
  // With θ = |n|, the derivative of sin θ / θ is n (cos θ - sin θ / θ) / θ²,
  // and that of cos θ is -n sin θ / θ.
  const T r2 = n.x * n.x + n.y * n.y;
  const auto near_axis = r2 < kOnAxis * kOnAxis;
  const T sinc = near_axis ? broadcast<T>(1.f) : (ray.x * n.x + ray.y * n.y) / r2;
  const T sinc_rate = near_axis ? T{} : (ray.z - sinc) / r2;
  const T radial = (grad.x * n.x + grad.y * n.y) * sinc_rate - grad.z * sinc;
  return {grad.x * sinc + n.x * radial, grad.y * sinc + n.y * radial};
}

// A ray in camera space whose parameter is the camera z.
struct DepthRay {
  Float3 origin, direction;

  RK_HD Float3 at(float depth) const { return origin + direction * depth; }
};

// Gives the DepthRay through each pixel of one camera.
class DepthRays {
 public:
  RK_HD explicit DepthRays(const Cameras& cameras) : camera_model_(cameras.camera_model) {
    const Camera<float> camera = cameras.at<float>(0);
    inv_focal_ = {1.f / camera.focal.x, 1.f / camera.focal.y}, principal_ = camera.principal;
  }

  RK_HD DepthRay operator()(int x, int y) const {
    const Vec2<float> n = {(x + .5f - principal_.x) * inv_focal_.x, (y + .5f - principal_.y) * inv_focal_.y};
    if (camera_model_ == CameraModel::kPinhole) return {{}, {n.x, n.y, 1.f}};
    if (camera_model_ == CameraModel::kOrtho) return {{n.x, n.y, 0.f}, {0.f, 0.f, 1.f}};
    constexpr float kMinForward = 1e-3f;  // a fisheye's ray that looks sideways or back has no depth
    const Float3 ray = pixel_ray(camera_model_, n);
    return {{}, ray * (1.f / vmax(ray.z, kMinForward))};
  }

 private:
  CameraModel camera_model_;
  Vec2<float> inv_focal_, principal_;
};

}  // namespace rk
