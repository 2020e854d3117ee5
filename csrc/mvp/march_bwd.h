// The backward pass of one ray in one box, and what is done with the sums over those.
//
// Opacity that a sample adds is taken from the saturating sample's weight, if there is one. So with g the
// gradient of the ray's summed shade, a sample's opacity has the gradient g · (shade - pivot), plus that of
// the ray's alpha if it never saturates. The samples are then independent, and may come in any order.
#pragma once

#include "mvp/bvh_build.h"
#include "mvp/march.h"

namespace rk::mvp {

// What a ray was worth to the loss.
struct Trail {
  Float4 grad_shade = {}, pivot = {};
  float grad_alpha = 0.f, last_weight = 0.f;
  int last_step = 0, last_box = 0;

  Trail() = default;

  // Also ends the ray where it saturated, or at once if it has no gradient.
  RK_HD Trail(Ray& ray, const SavedForBackward& kept, const Gradients& grad, int64_t index) {
    if (index < 0) return;
    const Ending ending = kept.endings[index];
    const float alpha = ending.alpha();
    const float grad_step = grad.depth && alpha > 0.f ? grad.depth[index] * ray.depth_stride / alpha : 0.f;
    grad_shade = to_float4(grad.color ? load3(grad.color + 3 * index) : Float3{}, grad_step);
    pivot = Float4{ending.pivot[0], ending.pivot[1], ending.pivot[2], ending.pivot[3]};
    grad_alpha = grad.alpha && !ending.saturated() ? grad.alpha[index] : 0.f;
    last_weight = ending.weight, last_step = ending.step, last_box = ending.box;
    const bool matters = sum_xyzw(vabs(grad_shade)) + vabs(grad_alpha) != 0.f;
    ray.end = matters ? vmin(last_step + 1, ray.end) : 0;
  }
};

// What a sample adds to the gradient of a grid: `value`, spread over the cell by its weights.
struct Deposit {
  Cell cell;
  Float4 value;
};

// A ray's way through one box. Its samples' gradients of y, and those times the steps since the first, are
// all that the pose and the ray need.
class Passage {
 public:
  Passage() = default;
  RK_HD Passage(const Ray& ray, const Pose& pose, int box, int first)
      : ray_(&ray), pose_(&pose), box_(box), first_(first), sum_{}, moment_{} {}

  // For the sample at y. False if the forward pass did not take it.
  template <class Material, class Foreground>
  RK_HD bool undo(const Material& material, Foreground& foreground, const Trail& trail, int step, Float4 y,
                  Deposit& to_template, Deposit& to_warp) {
    const bool is_last_step = step == trail.last_step, saturating = is_last_step && box_ == trail.last_box;
    if (is_last_step && box_ > trail.last_box) return false;
    const Sample sample = material.at(box_, y);
    if (!sample.usable()) return false;
    const Float4 shade = foreground.over(sample.shade(step), step);
    const float grad_alpha = sum_xyzw(trail.grad_shade * (shade - trail.pivot)) + trail.grad_alpha;
    // An empty sample drew nothing, so it takes no NaN or infinity from its pixel.
    if (sample.alpha == 0.f && !is_finite(grad_alpha)) return false;
    const float weight = (saturating ? trail.last_weight : sample.alpha) * foreground.transmittance();
    const SampleGradient grad =
        material.at_vjp(sample, trail.grad_shade * weight, saturating ? 0.f : grad_alpha);
    sum_ += grad.local, moment_ += grad.local * float(step - first_);
    to_template = {sample.voxel.cell, grad.voxel}, to_warp = {sample.warp.cell, grad.warp};
    return true;
  }

  // In the form of a Pose.
  RK_HD void pose_gradient(Float4* rows) const {
    const Axes axes(*pose_);
    const Float3 from = ray_->at(first_) - axes.center(), by = ray_->stride,
                 of_point = axes.local_vector_vjp(sum_);
    rows[0] = with_w(sum_ * from.x + moment_ * by.x, -of_point.x);
    rows[1] = with_w(sum_ * from.y + moment_ * by.y, -of_point.y);
    rows[2] = with_w(sum_ * from.z + moment_ * by.z, -of_point.z);
  }

  RK_HD RayGradient ray_gradient() const {
    const Axes axes(*pose_);
    return {axes.local_vector_vjp(sum_), axes.local_vector_vjp(sum_ * float(first_) + moment_)};
  }

 private:
  const Ray* ray_;
  const Pose* pose_;
  int box_, first_;
  Float4 sum_, moment_;
};

// The sums over the passages. Each is null if nothing that is wanted needs it.
struct Sums {
  Pose* poses;
  RayGradient* rays;
  Vec2<float>* depths;  // the gradients of each ray's `depth` and `depth_stride` through its splats

  Sums(Arena& arena, const Inputs& in, const Gradients& grad)
      : poses(grad.positions ? arena.allocate<Pose>(in.boxes.total()) : nullptr),
        rays(grad.reach_rays() ? arena.allocate<RayGradient>(in.sight.rays()) : nullptr),
        depths(grad.cameras && grad.splats ? arena.allocate<Vec2<float>>(in.sight.rays()) : nullptr) {}
};

RK_HD void finish_box(const Boxes& boxes, const Pose& sum, const Gradients& grad, size_t box) {
  RawBox raw(boxes, box);
  if (!raw.extent().present()) raw.rotation = {}, raw.inverse_scale = {};
  const Float3 x = load3(sum.rows[0]), y = load3(sum.rows[1]), z = load3(sum.rows[2]), s = raw.inverse_scale;
  store3(grad.positions + 3 * box, {sum.rows[0][3], sum.rows[1][3], sum.rows[2][3]});
  store3(grad.inverse_scales + 3 * box, x * raw.rotation.x + y * raw.rotation.y + z * raw.rotation.z);
  float* rotation = grad.rotations + 9 * box;
  store3(rotation, x * s), store3(rotation + 3, y * s), store3(rotation + 6, z * s);
}

// An empty ray's depth is 0, wherever the ray lies.
RK_HD float depth_gradient(const Ending& ending, const Gradients& grad, size_t ray) {
  return grad.depth && (ending.saturated() || ending.weight > 0.f) ? grad.depth[ray] : 0.f;
}

RK_HD bool is_zero(const RayGradient& grad) {
  return sum_xyz(vabs(to_float4(grad.origin)) + vabs(to_float4(grad.stride))) == 0.f;
}

RK_HD void finish_ray(const Sight& sight, const SavedForBackward& kept, const RayGradient& sum,
                      const Gradients& grad, size_t ray) {
  Line line = {};
  if (!is_zero(sum)) line = given_line(sight, ray).in_steps_vjp(sight.step, sum);
  store3(grad.origins + 3 * ray, line.origin), store3(grad.directions + 3 * ray, line.direction);
  grad.spans[2 * ray] = line.enter + depth_gradient(kept.endings[ray], grad, ray);
  grad.spans[2 * ray + 1] = 0.f;
}

RK_HD void finish_camera_part(const Sight& sight, const SavedForBackward& kept, const Sums& sums,
                              const Gradients& grad, int part) {
  const int pixels = sight.dims.width * sight.dims.height, parts = parts_per_camera(sight.dims);
  const int first = part / parts * pixels, skipped = part % parts * kRaysPerPart;
  Camera<float> sum = {};
  for (int ray = first + skipped; ray < first + vmin(skipped + kRaysPerPart, pixels); ++ray) {
    const float grad_depth = depth_gradient(kept.endings[ray], grad, ray);
    Vec2<float> grad_depths = {grad_depth, grad_depth * kept.endings[ray].mean_step};
    if (sums.depths) grad_depths.x += sums.depths[ray].x, grad_depths.y += sums.depths[ray].y;
    if (is_zero(sums.rays[ray]) && grad_depths.x == 0.f && grad_depths.y == 0.f) continue;
    CameraLine(sight, ray).in_steps_vjp(sight.step, sums.rays[ray], grad_depths, sum);
  }
  sum.for_each([&](float value, int place) { grad.cameras[size_t(part) * sum.kSize + place] = value; });
}

// From the sums to the gradients of the boxes, and of the rays or the cameras.
template <class Runner>
void finish(const Runner& runner, const Inputs& in, const SavedForBackward& kept, const Sums& sums,
            const Gradients& grad) {
  const Boxes boxes = in.boxes;
  const Sight sight = in.sight;
  if (grad.positions) {
    runner.for_each(boxes.total(), [=] RK_LAMBDA(int box) { finish_box(boxes, sums.poses[box], grad, box); });
  }
  if (grad.origins) {
    runner.for_each(sight.rays(),
                    [=] RK_LAMBDA(int ray) { finish_ray(sight, kept, sums.rays[ray], grad, ray); });
  }
  if (grad.cameras) {
    runner.for_each(sight.dims.images * parts_per_camera(sight.dims),
                    [=] RK_LAMBDA(int part) { finish_camera_part(sight, kept, sums, grad, part); });
  }
}

}  // namespace rk::mvp
