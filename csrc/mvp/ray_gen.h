// Ray generation and its gradient: a pixel's ray, given or from a camera, as a sequence of numbered samples.
#pragma once

#include "core/float4.h"
#include "core/rays.h"
#include "mvp/op.h"

namespace rk::mvp {

// A discretised ray: sample i lies at origin + i delta. Each is computed from i, as repeated additions drift.
struct Ray {
  Float3 origin, delta;
  int begin, end;            // those with begin <= i < end are taken
  float depth, depth_delta;  // the depth of sample 0, and its change with each step

  RK_HD Float3 at(float i) const { return origin + delta * i; }
};

// Rounds up to a step index, clamped to [0, kMaxSteps]. NaN gives 0.
RK_HD int ceil_step(float i) { return int(ceilf(clamp(i, 0.f, float(kMaxSteps)))); }

struct RayGradient {
  Float3 origin, delta;
};

// The points origin + t direction, for t from `t_min` to `t_max`.
struct RaySegment {
  Float3 origin, direction;
  float t_min, t_max;

  RK_HD Ray discretize(float step_size) const {
    constexpr float kEpsilon = 1e-5f;  // as in the authors' code
    const Float3 start = origin + direction * t_min;
    const Float3 delta = direction * step_size;
    const bool valid = is_finite(dot(start, delta)) && sum_xyz(vabs(to_float4(delta))) > 0.f;
    const int end = valid ? ceil_step((t_max + kEpsilon - t_min) / step_size) : 0;
    return {start, delta, 0, end, t_min, step_size};
  }

  // Holds the step indices fixed. `t_max` only decides which samples are taken, so its gradient is zero.
  RK_HD RaySegment discretize_vjp(float step_size, const RayGradient& grad) const {
    return {grad.origin, grad.origin * t_min + grad.delta * step_size, dot(grad.origin, direction), 0.f};
  }
};

RK_HD RaySegment load_segment(const RaySource& ray_source, size_t ray) {
  return {load3(ray_source.origins + 3 * ray), load3(ray_source.directions + 3 * ray),
          ray_source.spans[2 * ray], ray_source.spans[2 * ray + 1]};
}

// A pixel's ray in world space, clipped to the volume's cube.
class CameraRay {
 public:
  RK_HD CameraRay(const RaySource& ray_source, int ray) : camera_model_(ray_source.cameras.camera_model) {
    const int row = ray / ray_source.dims.width, image = row / ray_source.dims.height;
    camera_ = ray_source.cameras.at<float>(image);
    coords_ = normalized_coords(camera_, ray - row * ray_source.dims.width + 0.5f,
                                row - image * ray_source.dims.height + 0.5f);
    pixel_ray_ = pixel_ray(camera_model_, coords_);
    const Float3 direction = camera_.to_world(local_direction());
    inv_length_ = 1.f / sqrt_rn(dot(direction, direction));
    segment = {camera_.to_world(local_origin()), direction * inv_length_, 0.f, INFINITY};
    if (ray_source.volume_radius < INFINITY) {
      clip(segment.origin.x, segment.direction.x, ray_source.volume_radius, {1.f, 0.f, 0.f});
      clip(segment.origin.y, segment.direction.y, ray_source.volume_radius, {0.f, 1.f, 0.f});
      clip(segment.origin.z, segment.direction.z, ray_source.volume_radius, {0.f, 0.f, 1.f});
    }
    if (!has_ray(camera_model_, coords_)) segment.t_max = -INFINITY;
  }

  // Only the samples with near <= z < far are taken.
  RK_HD Ray discretize(float step_size, float near, float far) const {
    Ray ray = segment.discretize(step_size);
    ray.depth = camera_.to_camera(ray.origin).z, ray.depth_delta = dot(camera_.rotation.z, ray.delta);
    ray.begin = ceil_step((near - ray.depth) / ray.depth_delta);
    ray.end = ray.depth_delta > 0.f ? vmin(ceil_step((far - ray.depth) / ray.depth_delta), ray.end) : 0;
    return ray;
  }

  // Adds to `grad_camera`. `grad_depths` is the gradient of the ray's `depth` and `depth_delta`.
  RK_HD void discretize_vjp(float step_size, RayGradient grad, Vec2<float> grad_depths,
                            Camera<float>& grad_camera) const {
    const Ray ray = segment.discretize(step_size);
    grad.origin += camera_.to_camera_vjp(ray.origin, {0.f, 0.f, grad_depths.x}, grad_camera);
    grad.delta += camera_.rotation.z * grad_depths.y, grad_camera.rotation.z += ray.delta * grad_depths.y;
    RaySegment grad_segment = segment.discretize_vjp(step_size, grad);
    if (segment.t_min > 0.f) {  // it is (±radius - origin) / direction, along the entry face's axis
      const Float3 grad_at_face = entry_axis_ * (-grad_segment.t_min / dot(entry_axis_, segment.direction));
      grad_segment.origin += grad_at_face, grad_segment.direction += grad_at_face * segment.t_min;
    }
    const Float3 tangential =
        grad_segment.direction - segment.direction * dot(grad_segment.direction, segment.direction);
    const Float3 grad_local_direction =
        camera_.to_world_vjp(local_direction(), tangential * inv_length_, grad_camera);
    const Float3 grad_local_origin = camera_.to_world_vjp(local_origin(), grad_segment.origin, grad_camera);
    grad_camera.translation += grad_local_origin * -1.f;
    const Float3 grad_pixel_ray =
        camera_model_ == CameraModel::kOrtho ? grad_local_origin : grad_local_direction;
    const Vec2<float> grad_coords = pixel_ray_vjp(camera_model_, coords_, pixel_ray_, grad_pixel_ray);
    const float grad_x = grad_coords.x / camera_.focal.x, grad_y = grad_coords.y / camera_.focal.y;
    grad_camera.principal.x -= grad_x, grad_camera.focal.x -= grad_x * coords_.x;
    grad_camera.principal.y -= grad_y, grad_camera.focal.y -= grad_y * coords_.y;
  }

  RaySegment segment;

 private:
  // The direction and the origin, before their rotation into world space.
  RK_HD Float3 local_direction() const {
    return camera_model_ == CameraModel::kOrtho ? Float3{0.f, 0.f, 1.f} : pixel_ray_;
  }
  RK_HD Float3 local_origin() const {
    return (camera_model_ == CameraModel::kOrtho ? pixel_ray_ : Float3{}) - camera_.translation;
  }

  RK_HD void clip(float origin, float direction, float radius, const Float3& axis) {
    const float low = (-radius - origin) / direction, high = (radius - origin) / direction;
    if (const float t_min = vmin(low, high); t_min > segment.t_min) segment.t_min = t_min, entry_axis_ = axis;
    segment.t_max = vmin(vmax(low, high), segment.t_max);
  }

  CameraModel camera_model_;
  Camera<float> camera_;
  Vec2<float> coords_;
  Float3 pixel_ray_, entry_axis_ = {};
  float inv_length_;
};

// The ray with this index among all the images' pixels. A negative index gives a ray with no samples.
RK_HD Ray generate_ray(const RaySource& ray_source, int ray) {
  if (ray < 0) return {};
  if (ray_source.origins) return load_segment(ray_source, ray).discretize(ray_source.step_size);
  const float far =
      ray_source.depth_limits ? vmin(ray_source.depth_limits[ray], ray_source.far) : ray_source.far;
  if (!(far > ray_source.near)) return {};
  return CameraRay(ray_source, ray).discretize(ray_source.step_size, ray_source.near, far);
}

// The division of the images into patches of 8x4 rays, since neighbouring rays hit much the same primitives.
class RayPatches {
 public:
  static constexpr int kRays = 32;

  // The rays of an image that is narrower or lower than a patch are taken as one row.
  explicit RayPatches(const ImageBatchShape& dims)
      : tiled_(dims.width >= kWidth && dims.height >= kHeight),
        width_(tiled_ ? dims.width : dims.width * dims.height),
        height_(tiled_ ? dims.height : 1),
        patches_x_(ceil_div(width_, tiled_ ? kWidth : kRays)),
        per_image_(patches_x_ * ceil_div(height_, kHeight)),
        count_(dims.images * per_image_) {}

  RK_HD int count() const { return count_; }
  RK_HD int scene(int patch, const Primitives& primitives) const {
    return primitives.scenes > 1 ? patch / per_image_ : 0;
  }

  // The index of a patch's k-th ray, or -1 past the image's edge. They are in Morton order, so that any half
  // or quarter of a patch is compact too.
  RK_HD int ray(int patch, int k) const {
    const int image = patch / per_image_, in_image = patch - image * per_image_;
    const int x = tiled_ ? in_image % patches_x_ * kWidth + even_bits(k) : in_image * kRays + k;
    const int y = tiled_ ? in_image / patches_x_ * kHeight + even_bits(k >> 1) : 0;
    return x < width_ && y < height_ ? (image * height_ + y) * width_ + x : -1;
  }

 private:
  static constexpr int kWidth = 8, kHeight = kRays / kWidth;

  RK_HD static int even_bits(int k) { return (k & 1) | (k >> 1 & 2) | (k >> 2 & 4); }

  bool tiled_;
  int width_, height_, patches_x_, per_image_, count_;
};

}  // namespace rk::mvp
