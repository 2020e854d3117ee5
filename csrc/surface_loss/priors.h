// Supervision by a view's own depth map and normal map.
//
// A depth map that is known up to a scale and a shift is first aligned to the render by least squares, as in
// MiDaS. The alignment and the residuals' weights are constants to the gradient.
#pragma once

#include "surface_loss/task.h"

namespace rk::surface_loss {

// A rendered depth in the domain of a relative prior, in scene scales.
struct RelativeDepth {
  float value, derivative;
  float weight;  // on its residual, so that neither the sky nor a floater rules the fit

  RK_HD RelativeDepth(const Task& task, float depth) {
    const float z = depth / task.scene_scale;
    const bool is_inverse = task.depth_kind == DepthKind::kInverse;
    value = is_inverse ? 1.f / z : z;
    derivative = (is_inverse ? -value * value : 1.f) / task.scene_scale;
    weight = 1.f / vmax(value, 1.f);
  }
};

RK_HD bool has_depth_prior(const Task& task, int pixel) {
  return task.depth_prior[pixel] > 0.f && task.is_solid(pixel);
}

// Adds the pixel's terms of the normal equations, about an estimate of the means.
RK_HD void add_alignment_sums(const Task& task, const Alignment& about, int pixel, float* sums) {
  if (!has_depth_prior(task, pixel)) return;
  const RelativeDepth rendered(task, task.surface[pixel].depth);
  const float w = rendered.weight * rendered.weight;
  const float x = task.depth_prior[pixel] - about.prior_mean, y = rendered.value - about.rendered_mean;
  sums[0] += w, sums[1] += w * x, sums[2] += w * y, sums[3] += w * x * x, sums[4] += w * x * y;
}

// The scale is not positive if the prior is flat, or runs against the render.
RK_HD Alignment solve_alignment(const Alignment& about, const float* sums) {
  const float count = vmax(sums[0], 1e-30f), x = sums[1] / count, y = sums[2] / count;
  const float variance = sums[3] / count - x * x, prior_mean = about.prior_mean + x;
  const bool is_flat = !(variance > 1e-10f * prior_mean * prior_mean);
  return {prior_mean, about.rendered_mean + y, is_flat ? 0.f : (sums[4] / count - x * y) / variance};
}

// Returns `weight` times the L1 error of the logarithm of a metric depth, or of an aligned one's value.
RK_HD float depth_prior_loss(const Task& task, const Alignment* alignment, int pixel, float weight,
                             float& grad_depth) {
  if (!has_depth_prior(task, pixel)) return 0.f;
  const float depth = task.surface[pixel].depth, prior = task.depth_prior[pixel];
  float residual, derivative;
  if (task.depth_kind == DepthKind::kMetric) {
    residual = logf(depth / prior), derivative = 1.f / depth;
  } else {
    if (!(alignment->scale > 0.f)) return 0.f;
    const RelativeDepth rendered(task, depth);
    residual =
        (rendered.value - alignment->rendered_mean - alignment->scale * (prior - alignment->prior_mean)) *
        rendered.weight;
    derivative = rendered.derivative * rendered.weight;
  }
  grad_depth += weight * derivative * float((residual > 0.f) - (residual < 0.f));
  return weight * vabs(residual);
}

// Returns `weight` times 1 - cos between the normals.
RK_HD float normal_prior_loss(const Task& task, int pixel, float weight, Float3& grad_normal) {
  const Float3 prior = load3(task.normal_prior + 3 * size_t(pixel));
  if (!(dot(prior, prior) > 0.f && task.is_solid(pixel))) return 0.f;
  grad_normal += prior * -weight;
  return weight * (1.f - dot(prior, task.surface[pixel].normal));
}

}  // namespace rk::surface_loss
