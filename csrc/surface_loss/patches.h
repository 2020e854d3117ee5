// Multi-view patch consistency: 1 - NCC between a patch of the photo and its warp into neighbouring photos by
// the pixel's tangent plane.
//
// On that plane a ray r has the inverse depth ρ = m · r. A neighbour at (R, t) sees its point in the
// direction R r + ρ t, which for two pinholes is the plane's homography.
#pragma once

#include "surface_loss/task.h"

namespace rk::surface_loss {

constexpr int kPatchRadius = 3, kPatchArea = (2 * kPatchRadius + 1) * (2 * kPatchRadius + 1);
// A pair of patches costs at most this. One that is occluded, out of view or has no texture gives no
// gradient.
constexpr float kMaxPatchCost = 0.5f;
// A plane that a camera sees at a smaller cosine is not matched.
constexpr float kMinPatchCosine = 0.15f;
// Added to a patch's variance, in squared grey levels, so that noise correlates with nothing.
constexpr float kNoiseVariance = 4.f;

// The grid of cells, each of which has one patch.
struct PatchCells {
  int stride, offset_x, offset_y, columns, rows;

  RK_HD explicit PatchCells(const Task& task)
      : stride(task.patch_stride),
        offset_x(task.patch_offset % stride),
        offset_y(task.patch_offset / stride),
        columns(ceil_div(task.view.width(), stride)),
        rows(ceil_div(task.view.height(), stride)) {}

  // The cell whose patch is centred on the pixel, or -1.
  RK_HD int at(int x, int y) const {
    return y % stride == offset_y && x % stride == offset_x ? y / stride * columns + x / stride : -1;
  }
};

// A bilinear sample with its derivatives.
struct GraySample {
  float value, dx, dy;
};

// Returns false if the sample would touch a pixel that is masked or outside the image.
RK_HD bool sample_gray(const GrayView& view, const Vec2<float>& at, GraySample& sample) {
  const float x = at.x - .5f, y = at.y - .5f;
  if (!(x >= 0.f && y >= 0.f && x < view.width() - 1 && y < view.height() - 1)) return false;
  const int column = int(x), row = int(y);
  const int16_t *top = view.gray + row * view.width() + column, *bottom = top + view.width();
  const int a = top[0], b = top[1], c = bottom[0], d = bottom[1];
  const float fx = x - column, fy = y - row, top_dx = b - a, bottom_dx = d - c;
  const float upper = a + fx * top_dx, dy = c + fx * bottom_dx - upper;
  sample = {upper + fy * dy, top_dx + fy * (bottom_dx - top_dx), dy};
  return (a | b | c | d) >= 0;
}

// The patch around one pixel of the task's view.
class Patch {
 public:
  RK_HD Patch(const GrayView& view, int x, int y) : view_(view), rays_(view.cameras), x_(x), y_(y) {}

  // Measures the patch. Returns false if it is partly masked, or too flat to reach under kMaxPatchCost.
  RK_HD bool load() {
    const int center = gray(0, 0);
    int sum = 0, squares = 0, signs = 0;
    for (int dy = -kPatchRadius; dy <= kPatchRadius; ++dy) {
      for (int dx = -kPatchRadius; dx <= kPatchRadius; ++dx) {
        const int difference = gray(dx, dy) - center;
        sum += difference, squares += difference * difference, signs |= gray(dx, dy);
      }
    }
    const float offset = sum * (1.f / kPatchArea), variance = squares * (1.f / kPatchArea) - offset * offset;
    mean_ = center + offset, variance_ = variance + kNoiseVariance;
    return signs >= 0 && variance > (1 - kMaxPatchCost) * (1 - kMaxPatchCost) * variance_;
  }

  // Returns the cost against one neighbour, and adds the gradient of the plane `m` to `grad_m`.
  RK_HD float match(const GrayView& other, const Mat33<float>& rotation, const Float3& translation,
                    const Float3& m, Float3& grad_m) const {
    const Camera<float> camera = other.cameras.at<float>(0);
    // Sums over the pixels a here and b there, both less `mean_`: of b, b² and a b, and of their gradients.
    float b_sum = 0.f, bb_sum = 0.f, ab_sum = 0.f;
    Float3 grad_b = {}, grad_half_bb = {}, grad_ab = {};
    for (int dy = -kPatchRadius; dy <= kPatchRadius; ++dy) {
      for (int dx = -kPatchRadius; dx <= kPatchRadius; ++dx) {
        const Float3 ray = rays_(x_ + dx, y_ + dy).direction;
        const Float3 direction = rotation.matvec(ray) + translation * dot(m, ray);
        const ProjectedPoint<float> there = project_point(other.cameras, camera, direction);
        GraySample sample;
        if (!(direction.z > 0.f && sample_gray(other, there.pixel, sample))) return kMaxPatchCost;
        const float a = gray(dx, dy) - mean_, b = sample.value - mean_;
        const Float3 grad = ray * (sample.dx * dot(there.jacobian.x, translation) +
                                   sample.dy * dot(there.jacobian.y, translation));
        b_sum += b, bb_sum += b * b, ab_sum += a * b;
        grad_b += grad, grad_half_bb += grad * b, grad_ab += grad * a;
      }
    }
    constexpr float kInvArea = 1.f / kPatchArea;
    const float b_mean = b_sum * kInvArea,
                b_variance = vmax(bb_sum * kInvArea - b_mean * b_mean, 0.f) + kNoiseVariance;
    const float scale = kInvArea / vsqrt(variance_ * b_variance), ncc = ab_sum * scale;
    if (!(1.f - ncc < kMaxPatchCost)) return kMaxPatchCost;
    grad_m += (grad_half_bb - grad_b * b_mean) * (ncc * kInvArea / b_variance) - grad_ab * scale;
    return 1.f - ncc;
  }

 private:
  RK_HD int gray(int dx, int dy) const { return view_.gray[(y_ + dy) * view_.width() + x_ + dx]; }

  const GrayView& view_;
  DepthRays rays_;
  int x_, y_;
  float mean_, variance_;
};

// Returns `weight` times the sum of the pixel's costs against all neighbours, and sets its gradient.
RK_HD float patch_consistency(const Task& task, int x, int y, float weight, SurfacePixel& grad) {
  const GrayView& view = task.view;
  const int pixel = y * view.width() + x;
  grad = {};
  if (x < kPatchRadius || y < kPatchRadius || x >= view.width() - kPatchRadius ||
      y >= view.height() - kPatchRadius)
    return 0.f;
  Patch patch(view, x, y);
  if (!(task.is_solid(pixel) && patch.load())) return 0.f;
  const auto [normal, depth] = task.surface[pixel];
  const Float3 point = DepthRays(view.cameras)(x, y).at(depth);
  const auto is_facing = [](const Float3& normal, const Float3& point) {
    return -dot(normal, point) > kMinPatchCosine * vsqrt(dot(point, point));
  };
  if (!is_facing(normal, point)) return weight * kMaxPatchCost * task.num_neighbors;

  const Camera<float> camera = view.cameras.at<float>(0);
  const Mat33<float> inverse_transpose = camera.rotation.inverse_transpose();
  const float inv_offset = 1.f / dot(normal, point);
  const Float3 m = normal * inv_offset;
  float cost = 0.f;
  Float3 grad_m = {};
  for (int k = 0; k < task.num_neighbors; ++k) {
    const Camera<float> other = task.neighbors[k].cameras.at<float>(0);
    const Mat33<float> rotation = {inverse_transpose.matvec(other.rotation.x),
                                   inverse_transpose.matvec(other.rotation.y),
                                   inverse_transpose.matvec(other.rotation.z)};
    const Float3 translation = other.translation - rotation.matvec(camera.translation);
    cost += is_facing(rotation.matvec(normal), rotation.matvec(point) + translation)
                ? patch.match(task.neighbors[k], rotation, translation, m, grad_m)
                : kMaxPatchCost;
  }
  const float along_m = weight * dot(grad_m, m);
  grad = {(grad_m * weight - point * along_m) * inv_offset, -along_m / depth};
  return weight * cost;
}

}  // namespace rk::surface_loss
