// Defines the members of `PlaneKernels`, for a file that has included its backend's runner.
#pragma once

#include "core/rays.h"
#include "gaussians3d/planes.h"

namespace rk::gaussians3d {

// As in renderkit/ops/planes.py.
constexpr float kMinVariance = 1e-8f, kMinSlope = 0.05f, kMaxDepthRatio = 1.5f;

// A Gaussian's plane, whose normal is -Σ⁻¹ v for the view direction v.
class GaussianPlane {
 public:
  RK_HD GaussianPlane(const PlaneInputs& in, size_t row)
      : camera_(in.cameras.at<float>(0)),
        is_ortho_(in.cameras.camera_model == CameraModel::kOrtho),
        quat_{in.arrays.quats[4 * row], load3(in.arrays.quats + 4 * row + 1)},
        scales_(load3(in.arrays.scales + 3 * row)),
        point_(camera_.to_camera(load3(in.arrays.means + 3 * row))),
        inv_trace_(1.f / vmax(dot(scales_, scales_), 1e-36f)),
        precision_{precision(scales_.x), precision(scales_.y), precision(scales_.z)},
        local_dir_(
            quat_.inverse().rotate(camera_.rotation.transposed_matvec(is_ortho_ ? Float3{0, 0, 1} : point_))),
        normal_(camera_.rotation.matvec(quat_.rotate(local_dir_ * precision_)) * -1.f) {}

  RK_HD Plane plane() const { return {normal_.unit, -dot(normal_.unit, point_)}; }

  // Adds to the Gaussian's gradient. A small rotation ω of its axes moves a vector u of those axes by ω × u.
  RK_HD void vjp(const Plane& grad, const GaussianArrays<float>& grads, size_t row) const {
    const Float3 grad_normal = normal_.vjp(grad.normal - point_ * grad.distance) * -1.f;
    const Float3 grad_local = quat_.inverse().rotate(camera_.rotation.transposed_matvec(grad_normal));
    const Float3 local = local_dir_ * precision_, grad_dir = grad_local * precision_;
    Float3 grad_point = normal_.unit * -grad.distance;
    if (!is_ortho_) grad_point += camera_.rotation.matvec(quat_.rotate(grad_dir));
    const Quaternion<float> grad_quat =
        quat_.rotvec_vjp(cross(local, grad_local) + cross(grad_dir, local_dir_));
    const auto add = [](float* to, const Float3& value) { store3(to, load3(to) + value); };
    add(grads.means + 3 * row, camera_.rotation.transposed_matvec(grad_point));
    grads.quats[4 * row] += grad_quat.w, add(grads.quats + 4 * row + 1, grad_quat.v);
    add(grads.scales + 3 * row, grad_dir * local * scales_ * (-2.f * inv_trace_));
  }

 private:
  RK_HD float precision(float scale) const { return 1.f / (scale * scale * inv_trace_ + kMinVariance); }

  Camera<float> camera_;
  bool is_ortho_;
  Quaternion<float> quat_;
  Float3 scales_, point_;
  float inv_trace_;
  Float3 precision_, local_dir_;  // in the Gaussian's own axes
  Normalized normal_;
};

// Where a ray meets a pixel's blended plane. One that grazes it falls back towards the expected depth.
class PlaneHit {
 public:
  RK_HD PlaneHit(const Plane& blended, float expected_depth, const DepthRay& ray)
      : ray_(ray),
        normal_(blended.normal),
        distance_(blended.distance * normal_.inv_length),
        slope_(-dot(normal_.unit, ray.direction)),
        inv_slope_(1.f / vmax(slope_, kMinSlope)),
        expected_depth_(expected_depth),
        correction_((distance_ + dot(normal_.unit, ray.at(expected_depth))) * inv_slope_) {}

  RK_HD SurfacePixel surface() const { return {normal_.unit, expected_depth_ + correction_}; }

  // Sets the plane's gradient, and returns that of the expected depth.
  RK_HD float vjp(const SurfacePixel& grad, Plane& grad_blended) const {
    const float grad_offset = grad.depth * inv_slope_;
    const Float3 lever = ray_.at(expected_depth_ + (slope_ > kMinSlope ? correction_ : 0.f));
    grad_blended.distance = grad_offset * normal_.inv_length;
    grad_blended.normal =
        normal_.vjp(grad.normal + lever * grad_offset) - normal_.unit * (grad_blended.distance * distance_);
    return grad.depth - grad_offset * slope_;
  }

 private:
  DepthRay ray_;
  Normalized normal_;
  float distance_, slope_, inv_slope_, expected_depth_, correction_;
};

RK_HD PlaneHit plane_hit(const PlaneInputs& in, const PlaneBuffers& buffers, int pixel) {
  const int width = in.cameras.width;
  return {buffers.blended[pixel], buffers.depth[pixel], DepthRays(in.cameras)(pixel % width, pixel / width)};
}

template <class Backend>
void PlaneKernels<Backend>::prepare(const PlaneInputs& in, const PlaneBuffers& buffers) const {
  RunnerFor<Backend>(device, 4).for_each(in.count, [=] RK_LAMBDA(size_t row) {
    if (in.splats[row].opacity > 0.f) buffers.planes[row] = GaussianPlane(in, row).plane();
  });
  RunnerFor<Backend>(device).for_each(in.cameras.width * in.cameras.height, [=] RK_LAMBDA(int pixel) {
    buffers.depth_limits[pixel] *= kMaxDepthRatio;
  });
}

template <class Backend>
void PlaneKernels<Backend>::resolve(const PlaneInputs& in, const PlaneBuffers& buffers) const {
  RunnerFor<Backend>(device).for_each(in.cameras.width * in.cameras.height, [=] RK_LAMBDA(int pixel) {
    buffers.surface[pixel] = plane_hit(in, buffers, pixel).surface();
  });
}

template <class Backend>
void PlaneKernels<Backend>::resolve_bwd(const PlaneInputs& in, const PlaneBuffers& buffers) const {
  RunnerFor<Backend>(device).for_each(in.cameras.width * in.cameras.height, [=] RK_LAMBDA(int pixel) {
    const SurfacePixel grad = buffers.grad_surface[pixel];
    const bool has_gradient = grad.depth != 0.f || dot(grad.normal, grad.normal) != 0.f;
    Plane grad_blended = {};
    buffers.depth[pixel] = has_gradient ? plane_hit(in, buffers, pixel).vjp(grad, grad_blended) : 0.f;
    buffers.blended[pixel] = grad_blended;
  });
}

template <class Backend>
void PlaneKernels<Backend>::add_grad_splats(const PlaneInputs& in, const PlaneBuffers& buffers,
                                            Splat* grad_splats) const {
  RunnerFor<Backend>(device).for_each(in.count, [=] RK_LAMBDA(size_t row) {
    const Splat own = buffers.grad_splats[row];
    Splat sum = grad_splats[row];
    sum.for_each([&](float& value, int column) { value += reinterpret_cast<const float*>(&own)[column]; });
    grad_splats[row] = sum;
  });
}

template <class Backend>
void PlaneKernels<Backend>::planes_bwd(const PlaneInputs& in, const PlaneBuffers& buffers,
                                       const GaussianArrays<float>& grads) const {
  RunnerFor<Backend>(device, 4).for_each(in.count, [=] RK_LAMBDA(size_t row) {
    const Plane grad = buffers.grad_planes[row];
    if (grad.distance != 0.f || dot(grad.normal, grad.normal) != 0.f)
      GaussianPlane(in, row).vjp(grad, grads, row);
  });
}

template <class Backend>
void PlaneKernels<Backend>::flatness_bwd(const PlaneInputs& in, float weight,
                                         const GaussianArrays<float>& grads) const {
  RunnerFor<Backend>(device).for_each(in.count, [=] RK_LAMBDA(size_t row) {
    const Float3 s = load3(in.arrays.scales + 3 * row);
    grads.scales[3 * row + (s.x <= s.y && s.x <= s.z ? 0 : s.y <= s.z ? 1 : 2)] += weight / in.count;
  });
}

}  // namespace rk::gaussians3d
