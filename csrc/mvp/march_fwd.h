// MVP's forward accumulation along one ray, and what it saves for the backward pass. Samples add their
// opacity, by step and within a step by primitive, until the sum saturates at 1.
#pragma once

#include "mvp/medium.h"
#include "mvp/traversal.h"

namespace rk::mvp {

// How a ray ended, which is what its backward pass needs. An `rgb_step` is a sample's colour and then its
// step index, whose weighted mean gives the depth.
struct alignas(16) RayTermination {
  float pivot[4];  // the saturating sample's rgb_step, or else black at the mean step
  float weight;    // the saturating sample's weight, or else the ray's alpha
  float mean_step;
  int step, primitive;  // of the saturating sample; `primitive` is negative if there is none

  RK_HD bool saturated() const { return primitive >= 0; }
  RK_HD float alpha() const { return saturated() ? 1.f : weight; }
};

// The arrays that the forward pass saves for the backward pass.
struct SavedForBackward {
  Bvh bvh;
  RayTermination* terminations;
  Float3* colors;  // the rays', if there are splats

  SavedForBackward(Arena& arena, const Inputs& in)
      : bvh(arena, in.primitives),
        terminations(in.for_backward ? arena.allocate<RayTermination>(in.ray_source.num_rays()) : nullptr),
        colors(in.for_backward && in.splats.splats ? arena.allocate<Float3>(in.ray_source.num_rays())
                                                   : nullptr) {}
};

// One ray's running sums of colour, step index and alpha.
class RayIntegrator {
 public:
  // Adds a sample, and returns whether it saturates the ray.
  RK_HD bool add_sample(Float4 rgb_step, float opacity, int primitive, int step, RayTermination* terminations,
                        int ray) {
    if (alpha_ + opacity < 1.f) {
      sum_ += rgb_step * opacity, alpha_ += opacity;
      return false;
    }
    const float weight = 1.f - alpha_;
    sum_ += rgb_step * weight, alpha_ = 1.f;
    if (terminations)
      terminations[ray] = {
          {rgb_step[0], rgb_step[1], rgb_step[2], rgb_step[3]}, weight, sum_[3], step, primitive};
    return true;
  }

  RK_HD void write(const Ray& ray, const Outputs& out, const SavedForBackward& saved, size_t index) const {
    const float mean = alpha_ > 0.f ? sum_[3] / alpha_ : 0.f;
    store3(out.color + 3 * index, xyz(sum_));
    out.alpha[index] = alpha_, out.depth[index] = alpha_ > 0.f ? ray.depth + mean * ray.depth_delta : 0.f;
    if (saved.colors) saved.colors[index] = xyz(sum_);
    if (saved.terminations && alpha_ != 1.f)
      saved.terminations[index] = {{0.f, 0.f, 0.f, mean}, alpha_, mean, kMaxSteps, -1};
  }

  // A paused ray keeps its sums in its outputs.
  RK_HD void pause(const Outputs& out, size_t index) const {
    store3(out.color + 3 * index, xyz(sum_)), out.depth[index] = sum_[3], out.alpha[index] = alpha_;
  }
  // Also terminates the ray if it had saturated.
  RK_HD void resume(Ray& ray, const Outputs& out, size_t index) {
    sum_ = to_float4(load3(out.color + 3 * index), out.depth[index]), alpha_ = out.alpha[index];
    if (alpha_ == 1.f) ray.end = 0;
  }

 private:
  Float4 sum_ = {};
  float alpha_ = 0.f;
};

}  // namespace rk::mvp
