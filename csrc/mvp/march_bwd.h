// MVP's backward pass: the gradient of one ray in one primitive, and the chain rule from the sums of those to
// the op's inputs.
//
// Opacity that a sample adds is taken from the saturating sample's weight, if there is one. So with g the
// gradient of the ray's summed rgb_step, a sample's opacity has the gradient g · (rgb_step - pivot), plus
// that of the ray's alpha if it never saturates. The samples are then independent, and may come in any order.
#pragma once

#include "mvp/bvh_build.h"
#include "mvp/march_fwd.h"

namespace rk::mvp {

// The loss's gradient for one ray, with the ray's saturating sample.
struct RayOutputGrad {
  Float4 grad_rgb_step = {}, pivot = {};
  float grad_alpha = 0.f, last_weight = 0.f;
  int last_step = 0, last_primitive = 0;

  RayOutputGrad() = default;

  // Also terminates the ray where it saturated, or at once if it has no gradient.
  RK_HD RayOutputGrad(Ray& ray, const SavedForBackward& saved, const Gradients& grad, int64_t index) {
    if (index < 0) return;
    const RayTermination termination = saved.terminations[index];
    const float alpha = termination.alpha();
    const float grad_step = grad.depth && alpha > 0.f ? grad.depth[index] * ray.depth_delta / alpha : 0.f;
    grad_rgb_step = to_float4(grad.color ? load3(grad.color + 3 * index) : Float3{}, grad_step);
    pivot = Float4{termination.pivot[0], termination.pivot[1], termination.pivot[2], termination.pivot[3]};
    grad_alpha = grad.alpha && !termination.saturated() ? grad.alpha[index] : 0.f;
    last_weight = termination.weight, last_step = termination.step, last_primitive = termination.primitive;
    const bool has_gradient = sum_xyzw(vabs(grad_rgb_step)) + vabs(grad_alpha) != 0.f;
    ray.end = has_gradient ? vmin(last_step + 1, ray.end) : 0;
  }
};

// A sample's contribution to a grid's gradient: `value`, scattered over the cell by its trilinear weights.
struct VoxelGrad {
  Cell cell;
  Float4 value;
};

// The gradient of one ray-primitive pair. The pose and the ray need only two sums over its samples: of the
// gradient of y, and of that times the steps since the first.
class RayPrimitiveGrad {
 public:
  RayPrimitiveGrad() = default;
  RK_HD RayPrimitiveGrad(const Ray& ray, const Pose& pose, int primitive, int first)
      : ray_(&ray), pose_(&pose), primitive_(primitive), first_(first), sum_{}, moment_{} {}

  // Adds the sample at y, and writes its voxel gradients. Returns false if the forward pass did not take it.
  template <class Payload, class Foreground>
  RK_HD bool backward_sample(const Payload& payload, Foreground& foreground, const RayOutputGrad& output_grad,
                             int step, Float4 y, VoxelGrad& grad_template, VoxelGrad& grad_warp) {
    const bool is_last_step = step == output_grad.last_step,
               saturating = is_last_step && primitive_ == output_grad.last_primitive;
    if (is_last_step && primitive_ > output_grad.last_primitive) return false;
    const Sample sample = payload.sample(primitive_, y);
    if (!sample.valid()) return false;
    const Float4 rgb_step = foreground.over(sample.rgb_step(step), step);
    const float grad_alpha =
        sum_xyzw(output_grad.grad_rgb_step * (rgb_step - output_grad.pivot)) + output_grad.grad_alpha;
    // An empty sample contributed nothing, so it takes no NaN or infinity from its pixel.
    if (sample.alpha == 0.f && !is_finite(grad_alpha)) return false;
    const float weight = (saturating ? output_grad.last_weight : sample.alpha) * foreground.transmittance();
    const SampleGradient grad =
        payload.sample_vjp(sample, output_grad.grad_rgb_step * weight, saturating ? 0.f : grad_alpha);
    sum_ += grad.local, moment_ += grad.local * float(step - first_);
    grad_template = {sample.voxel.cell, grad.voxel}, grad_warp = {sample.warp.cell, grad.warp};
    return true;
  }

  // Writes the pose's gradient, as the three rows of a Pose.
  RK_HD void pose_gradient(Float4* rows) const {
    const LocalTransform transform(*pose_);
    const Float3 offset = ray_->at(first_) - transform.center(), delta = ray_->delta,
                 grad_point = transform.local_vector_vjp(sum_);
    rows[0] = with_w(sum_ * offset.x + moment_ * delta.x, -grad_point.x);
    rows[1] = with_w(sum_ * offset.y + moment_ * delta.y, -grad_point.y);
    rows[2] = with_w(sum_ * offset.z + moment_ * delta.z, -grad_point.z);
  }

  RK_HD RayGradient ray_gradient() const {
    const LocalTransform transform(*pose_);
    return {transform.local_vector_vjp(sum_), transform.local_vector_vjp(sum_ * float(first_) + moment_)};
  }

 private:
  const Ray* ray_;
  const Pose* pose_;
  int primitive_, first_;
  Float4 sum_, moment_;
};

// Gradients summed over the ray-primitive pairs. Each is null if no requested gradient needs it.
struct GradSums {
  Pose* poses;
  RayGradient* rays;
  Vec2<float>* depths;  // the gradients of each ray's `depth` and `depth_delta` through its splats

  GradSums(Arena& arena, const Inputs& in, const Gradients& grad)
      : poses(grad.positions ? arena.allocate<Pose>(in.primitives.total()) : nullptr),
        rays(grad.needs_ray_grads() ? arena.allocate<RayGradient>(in.ray_source.num_rays()) : nullptr),
        depths(grad.cameras && grad.splats ? arena.allocate<Vec2<float>>(in.ray_source.num_rays())
                                           : nullptr) {}
};

// Writes the gradients of a primitive's position, rotation and inverse scale, from that of its Pose.
RK_HD void write_primitive_grad(const Primitives& primitives, const Pose& sum, const Gradients& grad,
                                size_t primitive) {
  PrimitiveParams params(primitives, primitive);
  if (!params.aabb().valid()) params.rotation = {}, params.inverse_scale = {};
  const Float3 x = load3(sum.rows[0]), y = load3(sum.rows[1]), z = load3(sum.rows[2]),
               s = params.inverse_scale;
  store3(grad.positions + 3 * primitive, {sum.rows[0][3], sum.rows[1][3], sum.rows[2][3]});
  store3(grad.inverse_scales + 3 * primitive,
         x * params.rotation.x + y * params.rotation.y + z * params.rotation.z);
  float* rotation = grad.rotations + 9 * primitive;
  store3(rotation, x * s), store3(rotation + 3, y * s), store3(rotation + 6, z * s);
}

// The gradient of a ray's depth. An empty ray has none: its depth is 0, wherever the ray lies.
RK_HD float depth_gradient(const RayTermination& termination, const Gradients& grad, size_t ray) {
  return grad.depth && (termination.saturated() || termination.weight > 0.f) ? grad.depth[ray] : 0.f;
}

RK_HD bool is_zero(const RayGradient& grad) {
  return sum_xyz(vabs(to_float4(grad.origin)) + vabs(to_float4(grad.delta))) == 0.f;
}

// Writes the gradients of a given ray's origin, direction and span.
RK_HD void write_ray_grad(const RaySource& ray_source, const SavedForBackward& saved, const RayGradient& sum,
                          const Gradients& grad, size_t ray) {
  RaySegment grad_segment = {};
  if (!is_zero(sum)) grad_segment = load_segment(ray_source, ray).discretize_vjp(ray_source.step_size, sum);
  store3(grad.origins + 3 * ray, grad_segment.origin);
  store3(grad.directions + 3 * ray, grad_segment.direction);
  grad.spans[2 * ray] = grad_segment.t_min + depth_gradient(saved.terminations[ray], grad, ray);
  grad.spans[2 * ray + 1] = 0.f;
}

// Writes one partial sum of a camera's gradient, over kRaysPerPartial rays.
RK_HD void write_camera_grad_partial(const RaySource& ray_source, const SavedForBackward& saved,
                                     const GradSums& sums, const Gradients& grad, int partial) {
  const int pixels = ray_source.dims.width * ray_source.dims.height,
            partials = partials_per_camera(ray_source.dims);
  const int first = partial / partials * pixels, offset = partial % partials * kRaysPerPartial;
  Camera<float> sum = {};
  for (int ray = first + offset; ray < first + vmin(offset + kRaysPerPartial, pixels); ++ray) {
    const float grad_depth = depth_gradient(saved.terminations[ray], grad, ray);
    Vec2<float> grad_depths = {grad_depth, grad_depth * saved.terminations[ray].mean_step};
    if (sums.depths) grad_depths.x += sums.depths[ray].x, grad_depths.y += sums.depths[ray].y;
    if (is_zero(sums.rays[ray]) && grad_depths.x == 0.f && grad_depths.y == 0.f) continue;
    CameraRay(ray_source, ray).discretize_vjp(ray_source.step_size, sums.rays[ray], grad_depths, sum);
  }
  sum.for_each([&](float value, int index) { grad.cameras[size_t(partial) * sum.kSize + index] = value; });
}

// Turns the sums into the gradients of the primitives, and of the rays or the cameras.
template <class Runner>
void write_input_grads(const Runner& runner, const Inputs& in, const SavedForBackward& saved,
                       const GradSums& sums, const Gradients& grad) {
  const Primitives primitives = in.primitives;
  const RaySource ray_source = in.ray_source;
  if (grad.positions) {
    runner.for_each(primitives.total(), [=] RK_LAMBDA(int primitive) {
      write_primitive_grad(primitives, sums.poses[primitive], grad, primitive);
    });
  }
  if (grad.origins) {
    runner.for_each(ray_source.num_rays(),
                    [=] RK_LAMBDA(int ray) { write_ray_grad(ray_source, saved, sums.rays[ray], grad, ray); });
  }
  if (grad.cameras) {
    runner.for_each(
        ray_source.dims.images * partials_per_camera(ray_source.dims),
        [=] RK_LAMBDA(int partial) { write_camera_grad_partial(ray_source, saved, sums, grad, partial); });
  }
}

}  // namespace rk::mvp
