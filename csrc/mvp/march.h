// The forward pass of one ray. Samples add their opacity, by step and within a step by box, up to a sum of 1.
#pragma once

#include "mvp/medium.h"
#include "mvp/traversal.h"

namespace rk::mvp {

// What the backward pass needs of a ray. A shade is a sample's colour and then its step, whose mean under
// the weights gives the depth.
struct alignas(16) Ending {
  float pivot[4];  // the saturating sample's shade, or else black at the mean step
  float weight;    // the saturating sample's weight, or else the ray's alpha
  float mean_step;
  int step, box;  // of the saturating sample; `box` is negative if there is none

  RK_HD bool saturated() const { return box >= 0; }
  RK_HD float alpha() const { return saturated() ? 1.f : weight; }
};

// What lives from the forward pass to the backward one.
struct SavedForBackward {
  Tree tree;
  Ending* endings;
  Float3* colors;  // the rays', if there are splats

  SavedForBackward(Arena& arena, const Inputs& in)
      : tree(arena, in.boxes),
        endings(in.for_backward ? arena.allocate<Ending>(in.sight.rays()) : nullptr),
        colors(in.for_backward && in.splats.splats ? arena.allocate<Float3>(in.sight.rays()) : nullptr) {}
};

class Pixel {
 public:
  // Returns whether the sample ends the ray.
  RK_HD bool take(Float4 shade, float opacity, int box, int step, Ending* endings, int ray) {
    if (alpha_ + opacity < 1.f) {
      sum_ += shade * opacity, alpha_ += opacity;
      return false;
    }
    const float weight = 1.f - alpha_;
    sum_ += shade * weight, alpha_ = 1.f;
    if (endings) endings[ray] = {{shade[0], shade[1], shade[2], shade[3]}, weight, sum_[3], step, box};
    return true;
  }

  RK_HD void write(const Ray& ray, const Outputs& out, const SavedForBackward& kept, size_t index) const {
    const float mean = alpha_ > 0.f ? sum_[3] / alpha_ : 0.f;
    store3(out.color + 3 * index, xyz(sum_));
    out.alpha[index] = alpha_, out.depth[index] = alpha_ > 0.f ? ray.depth + mean * ray.depth_stride : 0.f;
    if (kept.colors) kept.colors[index] = xyz(sum_);
    if (kept.endings && alpha_ != 1.f)
      kept.endings[index] = {{0.f, 0.f, 0.f, mean}, alpha_, mean, kMaxSteps, -1};
  }

 private:
  Float4 sum_ = {};
  float alpha_ = 0.f;
};

}  // namespace rk::mvp
