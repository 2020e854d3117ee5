// Sums the terms of the surface loss, for a file that has included its backend's runner.
#pragma once

#include <initializer_list>

#include "ssim/tasks.h"
#include "surface_loss/consistency.h"
#include "surface_loss/patches.h"
#include "surface_loss/priors.h"

namespace rk::surface_loss {

// A term of the loss in fixed point. One that is not finite counts as zero, as its gradient does to Adam.
RK_HD int64_t to_fixed_point(float loss) {
  return vabs(loss) < 1e3f ? int64_t(loss * (1 / ssim::PhotometricLossTask::kLossUnit)) : 0;
}

// The first round finds the means, so that the variances of the second do not cancel in float32.
template <class Runner>
void align_depth_prior(const Runner& runner, const Task& task, const Scratch& scratch) {
  for (const bool is_first : {true, false}) {
    const int num_partials = runner.template partial_sums<Alignment::kSums>(
        task.pixels(), scratch.partials, [=] RK_LAMBDA(int pixel, float* sums) {
          add_alignment_sums(task, is_first ? Alignment{} : *scratch.alignment, pixel, sums);
        });
    runner.for_each(1, [=] RK_LAMBDA(int) {
      float sums[Alignment::kSums] = {};
      for (int row = 0; row < num_partials; ++row) {
        for (int k = 0; k < Alignment::kSums; ++k) sums[k] += scratch.partials[row * Alignment::kSums + k];
      }
      *scratch.alignment = solve_alignment(is_first ? Alignment{} : *scratch.alignment, sums);
    });
  }
}

template <class Runner>
void match_patches(const Runner& runner, const Task& task, const Scratch& scratch) {
  const PatchCells cells(task);
  const int count = cells.columns * cells.rows;
  const float weight = task.weights.patch_consistency / (float(count) * task.num_neighbors);
  runner.sum(count, scratch.totals, [=] RK_LAMBDA(int cell) {
    const int x = cell % cells.columns * cells.stride + cells.offset_x,
              y = cell / cells.columns * cells.stride + cells.offset_y;
    return to_fixed_point(patch_consistency(task, x, y, weight, scratch.patch_grads[cell]));
  });
}

template <class Backend>
void Kernels<Backend>::run(const Task& task, const Scratch& scratch) const {
  const RunnerFor<Backend> runner(device);
  const Weights weights = task.weights;
  const bool has_patches = weights.patch_consistency != 0.f && task.num_neighbors > 0,
             has_depth = weights.depth != 0.f && task.depth_prior,
             has_normal = weights.normal != 0.f && task.normal_prior;
  if (has_depth && task.depth_kind != DepthKind::kMetric) align_depth_prior(runner, task, scratch);
  if (has_patches) match_patches(RunnerFor<Backend>(device, kPatchArea), task, scratch);

  const PatchCells cells(task);
  const int width = task.view.width(), pixels = task.pixels();
  const float inv_pixels = 1.f / pixels;
  runner.sum(pixels, scratch.totals + 1, [=] RK_LAMBDA(int pixel) {
    const int x = pixel % width, y = pixel / width, cell = has_patches ? cells.at(x, y) : -1;
    SurfacePixel grad = cell < 0 ? SurfacePixel{} : scratch.patch_grads[cell];
    StencilGrad stencil = {};
    float loss = 0.f;
    if (weights.normal_consistency != 0.f)
      loss += normal_consistency(task, x, y, weights.normal_consistency * inv_pixels, grad.normal, stencil);
    if (has_depth)
      loss += depth_prior_loss(task, scratch.alignment, pixel, weights.depth * inv_pixels, grad.depth);
    if (has_normal) loss += normal_prior_loss(task, pixel, weights.normal * inv_pixels, grad.normal);
    task.grad[pixel] = grad, scratch.stencil_grads[pixel] = stencil;
    return to_fixed_point(loss);
  });

  // Each depth gathers from the pixels around it. Those on the border have no stencil, so rows may wrap.
  runner.for_each(pixels, [=] RK_LAMBDA(int pixel) {
    if (pixel == 0) *task.loss += scratch.totals[1] + (has_patches ? scratch.totals[0] : 0);
    const StencilGrad* here = scratch.stencil_grads + pixel;
    task.grad[pixel].depth +=
        (pixel >= 1 ? here[-1].right : 0.f) + (pixel + 1 < pixels ? here[1].left : 0.f) +
        (pixel >= width ? here[-width].down : 0.f) + (pixel + width < pixels ? here[width].up : 0.f);
  });
}

}  // namespace rk::surface_loss
