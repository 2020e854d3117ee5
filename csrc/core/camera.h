// Camera models (pinhole, orthographic, fisheye) and their VJPs: OpenCV's axes, with pixel centres at +0.5.
#pragma once

#include "core/vec.h"

namespace rk {

enum class CameraModel { kPinhole, kOrtho, kFisheye };

// Extrinsics (world to camera) and intrinsics. A camera's gradient has the same type.
template <class T>
struct Camera {
  Mat33<T> rotation;  // may carry a scale, so its transpose is not its inverse
  Vec3<T> translation;
  Vec2<T> focal, principal;

  static constexpr int kViewmatSize = 16, kIntrinsicsSize = 9, kSize = kViewmatSize + kIntrinsicsSize;

  // Calls visit(value, index) for each parameter. The index runs over the 4x4 view matrix, then the 3x3 K.
  template <class Visit>
  RK_HD void for_each(Visit visit) {
    const auto row = [&](Vec3<T>& r, T& t, int index) {
      visit(r.x, index), visit(r.y, index + 1), visit(r.z, index + 2), visit(t, index + 3);
    };
    row(rotation.x, translation.x, 0), row(rotation.y, translation.y, 4), row(rotation.z, translation.z, 8);
    visit(focal.x, kViewmatSize), visit(principal.x, kViewmatSize + 2);
    visit(focal.y, kViewmatSize + 4), visit(principal.y, kViewmatSize + 5);
  }

  RK_HD Vec3<T> to_camera(const Vec3<T>& world) const { return rotation.matvec(world) + translation; }

  RK_HD Vec3<T> to_camera_vjp(const Vec3<T>& world, const Vec3<T>& grad, Camera& grad_camera) const {
    grad_camera.rotation.add_outer(grad, world);
    grad_camera.translation += grad;
    return rotation.transposed_matvec(grad);
  }

  // Transforms a vector (not a point) from camera space to world space.
  RK_HD Vec3<T> to_world(const Vec3<T>& vector) const {
    return rotation.inverse_transpose().transposed_matvec(vector);
  }

  // Returns the vector's gradient. The derivative of R⁻¹ is -R⁻¹ dR R⁻¹.
  RK_HD Vec3<T> to_world_vjp(const Vec3<T>& vector, const Vec3<T>& grad, Camera& grad_camera) const {
    const Vec3<T> grad_vector = rotation.inverse_transpose().matvec(grad);
    grad_camera.rotation.add_outer(grad_vector, to_world(vector) * broadcast<T>(-1.f));
    return grad_vector;
  }

  // The view matrix's scale, in camera units per world unit: the root mean square of the rows' lengths.
  RK_HD T scale() const {
    const auto& [x, y, z] = rotation;
    return sqrt_rn((dot(x, x) + dot(y, y) + dot(z, z)) * (1.f / 3));
  }

  RK_HD void scale_vjp(T grad, Camera& grad_camera) const {
    const T factor = grad / (3.f * scale());
    Mat33<T>& sum = grad_camera.rotation;
    sum.x += rotation.x * factor, sum.y += rotation.y * factor, sum.z += rotation.z * factor;
  }

  // The view direction from the camera to a point, in world space and not normalised.
  RK_HD Vec3<T> view_dir(const Vec3<T>& world) const { return world + to_world(translation); }

  // Adds to the camera's gradient. The point's gradient is `grad` itself.
  RK_HD void view_dir_vjp(const Vec3<T>& grad, Camera& grad_camera) const {
    grad_camera.translation += to_world_vjp(translation, grad, grad_camera);
  }
};

// A batch of cameras, as they come from Python.
struct Cameras {
  const float *viewmats, *intrinsics;
  int width, height;
  CameraModel camera_model;

  template <class T>
  RK_HD Camera<T> at(int image) const {
    using Layout = Camera<T>;
    const float* viewmat = viewmats + size_t(image) * Layout::kViewmatSize;
    const float* k = intrinsics + size_t(image) * Layout::kIntrinsicsSize;
    Camera<T> camera;
    camera.for_each([&](T& value, int index) {
      value = broadcast<T>(index < Layout::kViewmatSize ? viewmat[index] : k[index - Layout::kViewmatSize]);
    });
    return camera;
  }
};

// A projected point: its pixel coordinates, and their Jacobian with respect to the camera-space point.
template <class T>
struct ProjectedPoint {
  Vec2<T> pixel;
  Mat23<T> jacobian;
};

// Frustum margin for the pinhole Jacobian, as a fraction of the image's size. Far outside the image the true
// Jacobian would stretch a primitive across it, so it is taken at the point clamped to this margin.
constexpr float kPinholeMargin = 0.15f;

template <class T>
struct PinholeAxis {
  T offset, clamped;  // from the principal point: as it is, and clamped to the margin

  RK_HD PinholeAxis(T slope, T focal, T principal, int pixels)
      : offset(focal * slope),
        clamped(
            clamp(offset, -kPinholeMargin * pixels - principal, (1 + kPinholeMargin) * pixels - principal)) {}
};

// An equidistant fisheye scales (x, y) by g = θ / r. Its derivatives are ∂g/∂x = x k, ∂g/∂z = -q, ∂k/∂x = x l
// and ∂k/∂z = 2 q², with q = 1 / (r² + z²). Near the axis the closed forms cancel, and series stand in.
template <class T>
struct Fisheye {
  T q, g, k, l;

  RK_HD explicit Fisheye(const Vec3<T>& p) {
    const T r2 = p.x * p.x + p.y * p.y, r = vsqrt(r2), w = 1.f / p.z, w2 = w * w, t = r2 * w2;
    const auto near_axis = t < 0.01f && p.z > 0.f;
    q = 1.f / (r2 + p.z * p.z);
    g = near_axis ? w * (1.f - t * (1.f / 3 - t * (1.f / 5 - t * (1.f / 7)))) : vatan2(r, p.z) / r;
    k = near_axis ? w * w2 * (-2.f / 3 + t * (4.f / 5 - t * (6.f / 7))) : (p.z * q - g) / r2;
    l = near_axis ? w * w2 * w2 * (8.f / 5 - t * (24.f / 7)) : (-2.f * p.z * q * q - 3.f * k) / r2;
  }

  RK_HD Mat23<T> jacobian(const Vec3<T>& p) const {
    return {{g + p.x * p.x * k, p.x * p.y * k, -p.x * q}, {p.x * p.y * k, g + p.y * p.y * k, -p.y * q}};
  }
};

// Projects a camera-space point to pixel coordinates.
template <class T>
RK_HD ProjectedPoint<T> project_point(const Cameras& cameras, const Camera<T>& camera, const Vec3<T>& p) {
  const Vec2<T> f = camera.focal, c = camera.principal;
  if (cameras.camera_model == CameraModel::kPinhole) {
    const T w = 1.f / p.z;
    const PinholeAxis<T> x(p.x * w, f.x, c.x, cameras.width), y(p.y * w, f.y, c.y, cameras.height);
    return {{x.offset + c.x, y.offset + c.y},
            {{f.x * w, T{}, -x.clamped * w}, {T{}, f.y * w, -y.clamped * w}}};
  }
  if (cameras.camera_model == CameraModel::kOrtho)
    return {{f.x * p.x + c.x, f.y * p.y + c.y}, {{f.x, T{}, T{}}, {T{}, f.y, T{}}}};
  const Fisheye<T> fisheye(p);
  const Mat23<T> unit = fisheye.jacobian(p);
  return {{f.x * fisheye.g * p.x + c.x, f.y * fisheye.g * p.y + c.y}, {unit.x * f.x, unit.y * f.y}};
}

// VJP of one axis of a pinhole. Returns the gradients of the point's coordinate on that axis, and of its z.
template <class T>
RK_HD Vec2<T> pinhole_vjp(T coord, T w, T focal, T principal, int pixels, T grad_pixel, T grad_zoom,
                          T grad_shear, T& grad_focal, T& grad_principal) {
  const PinholeAxis<T> axis(coord * w, focal, principal, pixels);
  const T grad_clamped = -grad_shear * w, grad_unclamped = axis.clamped == axis.offset ? grad_clamped : T{};
  const T grad_offset = grad_pixel + grad_unclamped;
  grad_focal += (grad_offset * coord + grad_zoom) * w;
  grad_principal += grad_unclamped - grad_clamped;  // the margins move with it
  const T grad_w = (grad_offset * coord + grad_zoom) * focal - grad_shear * axis.clamped;
  return {grad_offset * focal * w, -grad_w * w * w};
}

template <class T>
RK_HD Vec3<T> fisheye_vjp(const Vec2<T>& f, const Vec3<T>& p, const ProjectedPoint<T>& grad,
                          Vec2<T>& grad_focal) {
  const Fisheye<T> fisheye(p);
  const Mat23<T> unit = fisheye.jacobian(p), n = {grad.jacobian.x * f.x, grad.jacobian.y * f.y};
  grad_focal.x += grad.pixel.x * fisheye.g * p.x + dot(grad.jacobian.x, unit.x);
  grad_focal.y += grad.pixel.y * fisheye.g * p.y + dot(grad.jacobian.y, unit.y);
  const T mixed = n.x.y + n.y.x, grad_g = n.x.x + n.y.y, grad_q = -(n.x.z * p.x + n.y.z * p.y);
  const T grad_k = n.x.x * p.x * p.x + mixed * p.x * p.y + n.y.y * p.y * p.y,
          q2 = 2.f * fisheye.q * fisheye.q;
  const T radial = grad_g * fisheye.k + grad_k * fisheye.l - grad_q * q2;
  return unit.x * (f.x * grad.pixel.x) + unit.y * (f.y * grad.pixel.y) +
         Vec3<T>{radial * p.x + fisheye.k * (2.f * n.x.x * p.x + mixed * p.y) - n.x.z * fisheye.q,
                 radial * p.y + fisheye.k * (2.f * n.y.y * p.y + mixed * p.x) - n.y.z * fisheye.q,
                 (grad_k - grad_q * p.z) * q2 - grad_g * fisheye.q};
}

// Returns the point's gradient, and adds to those of the focal lengths and the principal point.
template <class T>
RK_HD Vec3<T> project_point_vjp(const Cameras& cameras, const Camera<T>& camera, const Vec3<T>& p,
                                const ProjectedPoint<T>& grad, Camera<T>& grad_camera) {
  const Vec2<T> f = camera.focal, c = camera.principal;
  Vec2<T>&grad_f = grad_camera.focal, &grad_c = grad_camera.principal;
  const Mat23<T>& j = grad.jacobian;
  grad_c.x += grad.pixel.x, grad_c.y += grad.pixel.y;
  if (cameras.camera_model == CameraModel::kPinhole) {
    const T w = 1.f / p.z;
    const Vec2<T> x =
        pinhole_vjp(p.x, w, f.x, c.x, cameras.width, grad.pixel.x, j.x.x, j.x.z, grad_f.x, grad_c.x);
    const Vec2<T> y =
        pinhole_vjp(p.y, w, f.y, c.y, cameras.height, grad.pixel.y, j.y.y, j.y.z, grad_f.y, grad_c.y);
    return {x.x, y.x, x.y + y.y};
  }
  if (cameras.camera_model == CameraModel::kFisheye) return fisheye_vjp(f, p, grad, grad_f);
  grad_f.x += grad.pixel.x * p.x + j.x.x, grad_f.y += grad.pixel.y * p.y + j.y.y;
  return {f.x * grad.pixel.x, f.y * grad.pixel.y, T{}};
}

}  // namespace rk
