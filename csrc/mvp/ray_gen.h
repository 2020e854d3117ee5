// The ray of a pixel as a row of numbered samples, and its gradient. The ray is given, or is a camera's.
#pragma once

#include "core/float4.h"
#include "core/rays.h"
#include "mvp/op.h"

namespace rk::mvp {

// Sample i lies at origin + i stride. Each is placed from its number, as repeated additions would drift.
struct Ray {
  Float3 origin, stride;
  int begin, end;  // those with begin <= i < end are taken
  float depth, depth_stride;

  RK_HD Float3 at(float i) const { return origin + stride * i; }
};

// The first step that is not under `i`. It is 0 for a NaN.
RK_HD int step_from(float i) { return int(ceilf(clamp(i, 0.f, float(kMaxSteps)))); }

struct RayGradient {
  Float3 origin, stride;
};

// The points origin + t direction, for t from `enter` to `leave`.
struct Line {
  Float3 origin, direction;
  float enter, leave;

  RK_HD Ray in_steps(float step) const {
    constexpr float kOverhang = 1e-5f;  // as in the authors' code
    const Float3 start = origin + direction * enter;
    const Float3 stride = direction * step;
    const bool usable = is_finite(dot(start, stride)) && sum_xyz(vabs(to_float4(stride))) > 0.f;
    const int end = usable ? step_from((leave + kOverhang - enter) / step) : 0;
    return {start, stride, 0, end, enter, step};
  }

  // At fixed step numbers. `leave` only decides which samples are taken.
  RK_HD Line in_steps_vjp(float step, const RayGradient& grad) const {
    return {grad.origin, grad.origin * enter + grad.stride * step, dot(grad.origin, direction), 0.f};
  }
};

RK_HD Line given_line(const Sight& sight, size_t ray) {
  return {load3(sight.origins + 3 * ray), load3(sight.directions + 3 * ray), sight.spans[2 * ray],
          sight.spans[2 * ray + 1]};
}

// A pixel's line, in the world's axes, from where it enters the cube to where it leaves.
class CameraLine {
 public:
  RK_HD CameraLine(const Sight& sight, int ray) : camera_model_(sight.cameras.camera_model) {
    const int row = ray / sight.dims.width, image = row / sight.dims.height;
    camera_ = sight.cameras.at<float>(image);
    place_ = normalized_coords(camera_, ray - row * sight.dims.width + 0.5f,
                               row - image * sight.dims.height + 0.5f);
    through_ = pixel_ray(camera_model_, place_);
    const Float3 direction = camera_.to_world(heading());
    over_length_ = 1.f / sqrt_rn(dot(direction, direction));
    line = {camera_.to_world(start()), direction * over_length_, 0.f, INFINITY};
    if (sight.volume_radius < INFINITY) {
      clip(line.origin.x, line.direction.x, sight.volume_radius, {1.f, 0.f, 0.f});
      clip(line.origin.y, line.direction.y, sight.volume_radius, {0.f, 1.f, 0.f});
      clip(line.origin.z, line.direction.z, sight.volume_radius, {0.f, 0.f, 1.f});
    }
    if (!has_ray(camera_model_, place_)) line.leave = -INFINITY;
  }

  // Only the samples with near <= z < far are taken.
  RK_HD Ray in_steps(float step, float near, float far) const {
    Ray ray = line.in_steps(step);
    ray.depth = camera_.to_camera(ray.origin).z, ray.depth_stride = dot(camera_.rotation.z, ray.stride);
    ray.begin = step_from((near - ray.depth) / ray.depth_stride);
    ray.end = ray.depth_stride > 0.f ? vmin(step_from((far - ray.depth) / ray.depth_stride), ray.end) : 0;
    return ray;
  }

  // `grad_depths` is the gradient of the ray's `depth` and `depth_stride`.
  RK_HD void in_steps_vjp(float step, RayGradient grad, Vec2<float> grad_depths, Camera<float>& sum) const {
    const Ray ray = line.in_steps(step);
    grad.origin += camera_.to_camera_vjp(ray.origin, {0.f, 0.f, grad_depths.x}, sum);
    grad.stride += camera_.rotation.z * grad_depths.y, sum.rotation.z += ray.stride * grad_depths.y;
    Line of_line = line.in_steps_vjp(step, grad);
    if (line.enter > 0.f) {  // it is (±radius - origin) / direction, along the face's axis
      const Float3 pull = face_ * (-of_line.enter / dot(face_, line.direction));
      of_line.origin += pull, of_line.direction += pull * line.enter;
    }
    const Float3 across = of_line.direction - line.direction * dot(of_line.direction, line.direction);
    const Float3 grad_heading = camera_.to_world_vjp(heading(), across * over_length_, sum);
    const Float3 grad_start = camera_.to_world_vjp(start(), of_line.origin, sum);
    sum.translation += grad_start * -1.f;
    const Float3 grad_through = camera_model_ == CameraModel::kOrtho ? grad_start : grad_heading;
    const Vec2<float> grad_place = pixel_ray_vjp(camera_model_, place_, through_, grad_through);
    const float across_x = grad_place.x / camera_.focal.x, across_y = grad_place.y / camera_.focal.y;
    sum.principal.x -= across_x, sum.focal.x -= across_x * place_.x;
    sum.principal.y -= across_y, sum.focal.y -= across_y * place_.y;
  }

  Line line;

 private:
  // The direction and the origin, before they are turned into the world's axes.
  RK_HD Float3 heading() const {
    return camera_model_ == CameraModel::kOrtho ? Float3{0.f, 0.f, 1.f} : through_;
  }
  RK_HD Float3 start() const {
    return (camera_model_ == CameraModel::kOrtho ? through_ : Float3{}) - camera_.translation;
  }

  RK_HD void clip(float origin, float direction, float radius, const Float3& axis) {
    const float low = (-radius - origin) / direction, high = (radius - origin) / direction;
    if (const float enter = vmin(low, high); enter > line.enter) line.enter = enter, face_ = axis;
    line.leave = vmin(vmax(low, high), line.leave);
  }

  CameraModel camera_model_;
  Camera<float> camera_;
  Vec2<float> place_;
  Float3 through_, face_ = {};
  float over_length_;
};

// A negative index gives a ray with no samples.
RK_HD Ray ray_of(const Sight& sight, int ray) {
  if (ray < 0) return {};
  if (sight.origins) return given_line(sight, ray).in_steps(sight.step);
  const float far = sight.limits ? vmin(sight.limits[ray], sight.far) : sight.far;
  if (!(far > sight.near)) return {};
  return CameraLine(sight, ray).in_steps(sight.step, sight.near, far);
}

// Rays go in patches of one image, since neighbours meet much the same boxes.
class Patches {
 public:
  static constexpr int kRays = 32;

  // The rays of an image that is too narrow or too low are taken as one row.
  explicit Patches(const ImageBatchShape& dims)
      : tiled_(dims.width >= kWide && dims.height >= kTall),
        width_(tiled_ ? dims.width : dims.width * dims.height),
        height_(tiled_ ? dims.height : 1),
        across_(ceil_div(width_, tiled_ ? kWide : kRays)),
        each_(across_ * ceil_div(height_, kTall)),
        count_(dims.images * each_) {}

  RK_HD int count() const { return count_; }
  RK_HD int scene(int patch, const Boxes& boxes) const { return boxes.scenes > 1 ? patch / each_ : 0; }

  // In Z order, so that any half or quarter of a patch is compact too. Negative past the image's edge.
  RK_HD int ray(int patch, int k) const {
    const int image = patch / each_, own = patch - image * each_;
    const int x = tiled_ ? own % across_ * kWide + even_bits(k) : own * kRays + k;
    const int y = tiled_ ? own / across_ * kTall + even_bits(k >> 1) : 0;
    return x < width_ && y < height_ ? (image * height_ + y) * width_ + x : -1;
  }

 private:
  static constexpr int kWide = 8, kTall = kRays / kWide;

  RK_HD static int even_bits(int k) { return (k & 1) | (k >> 1 & 2) | (k >> 2 & 4); }

  bool tiled_;
  int width_, height_, across_, each_, count_;
};

}  // namespace rk::mvp
