// The losses on one view's rendered normals and depth, with their gradient, in one pass.
//
// consistency.h, patches.h and priors.h have the terms' maths, and kernels.h sums them. Each term is a mean
// over the image, in which pixels that it does not apply to count as zero. No sum depends on thread timing.
#pragma once

#include "core/rays.h"
#include "core/runner.h"
#include "core/surface.h"

namespace rk::surface_loss {

// A photo's grey level is the sum of its three bytes. It is negative where the mask hides the photo.
constexpr float kMaxGray = 3 * 255;
constexpr int kMaxNeighbors = 4;

struct GrayView {
  const int16_t* gray;
  Cameras cameras;  // one, whose view matrix is a similarity

  RK_HD int width() const { return cameras.width; }
  RK_HD int height() const { return cameras.height; }
};

// What a depth map holds: camera z; or z, or 1 / z, up to a scale and a shift.
enum class DepthKind { kMetric, kRelative, kInverse };

struct Weights {
  float normal_consistency, patch_consistency, depth, normal;
};

// The gradients that a pixel's consistency gives the depths of the four pixels around it.
struct alignas(16) StencilGrad {
  float left, right, up, down;
};

// The line from a depth prior's values to the render's, through their means.
struct Alignment {
  static constexpr int kSums = 5;
  float prior_mean, rendered_mean, scale;
};

struct Scratch {
  SurfacePixel* patch_grads;  // for each cell of patches.h
  StencilGrad* stencil_grads;
  float* partials;
  Alignment* alignment;
  int64_t* totals;  // of the patches, and of the pixels

  Scratch(Arena& arena, size_t pixels)
      : patch_grads(arena.allocate<SurfacePixel>(pixels)),
        stencil_grads(arena.allocate<StencilGrad>(pixels)),
        partials(arena.allocate<float>(kMaxPartials * Alignment::kSums)),
        alignment(arena.allocate<Alignment>(1)),
        totals(arena.allocate<int64_t>(2)) {}
};

struct Task {
  GrayView view, neighbors[kMaxNeighbors];
  int num_neighbors;
  int patch_stride, patch_offset;  // one pixel of each stride x stride cell gets a patch: this one, row-major
  const float *depth_prior, *normal_prior;  // (H, W) and (H, W, 3), zero where unknown; either may be null
  DepthKind depth_kind;
  float scene_scale;  // the subject's distance
  Weights weights;
  const SurfacePixel* surface;
  const float* alpha;
  SurfacePixel* grad;
  int64_t* loss;  // gains the loss, in the photometric loss's unit

  RK_HD int pixels() const { return view.width() * view.height(); }

  // Whether the pixel shows a surface that the mask does not hide.
  RK_HD bool is_solid(int pixel) const {
    return view.gray[pixel] >= 0 && alpha[pixel] > .5f && surface[pixel].depth > 0.f;
  }
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const Task& task, const Scratch& scratch) const;
};

}  // namespace rk::surface_loss
