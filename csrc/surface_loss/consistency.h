// Depth-normal consistency: the distance between a pixel's rendered normal and that of the depth map around
// it.
//
// An edge in the photo may be one of the surface, so the term is weighted by (1 - edge)², as in PGSR.
#pragma once

#include "surface_loss/task.h"

namespace rk::surface_loss {

// The distance is smoothed within this of zero (Charbonnier). Unlike 1 - cos, it still flattens a slight
// ripple.
constexpr float kNormalSmoothing = 0.05f;

// Returns the pixel's loss times `weight`, adds to its normal's gradient, and sets its neighbours'.
RK_HD float normal_consistency(const Task& task, int x, int y, float weight, Float3& grad_normal,
                               StencilGrad& grad_depths) {
  const int width = task.view.width(), pixel = y * width + x;
  if (x < 1 || y < 1 || x >= width - 1 || y >= task.view.height() - 1) return 0.f;
  const int left = pixel - 1, right = pixel + 1, up = pixel - width, down = pixel + width;
  if (!(task.is_solid(pixel) && task.is_solid(left) && task.is_solid(right) && task.is_solid(up) &&
        task.is_solid(down)))
    return 0.f;
  const int16_t* gray = task.view.gray;
  const float edge =
      vmax(vabs(float(gray[right] - gray[left])), vabs(float(gray[down] - gray[up]))) * (1 / kMaxGray);
  weight *= (1.f - edge) * (1.f - edge);

  const DepthRays rays(task.view.cameras);
  const DepthRay to_left = rays(x - 1, y), to_right = rays(x + 1, y), to_up = rays(x, y - 1),
                 to_down = rays(x, y + 1);
  const SurfacePixel* surface = task.surface;
  const Float3 along_x = to_right.at(surface[right].depth) - to_left.at(surface[left].depth);
  const Float3 along_y = to_down.at(surface[down].depth) - to_up.at(surface[up].depth);
  const Normalized from_depth(cross(along_y, along_x));

  const Float3 difference = surface[pixel].normal - from_depth.unit;
  const float distance = vsqrt(dot(difference, difference) + kNormalSmoothing * kNormalSmoothing);
  grad_normal += difference * (weight / distance);
  const Float3 grad_cross = from_depth.vjp(difference * (-weight / distance));
  const Float3 grad_x = cross(grad_cross, along_y), grad_y = cross(along_x, grad_cross);
  grad_depths = {-dot(grad_x, to_left.direction), dot(grad_x, to_right.direction),
                 -dot(grad_y, to_up.direction), dot(grad_y, to_down.direction)};
  return weight * (distance - kNormalSmoothing);
}

}  // namespace rk::surface_loss
