// The gradient of the splats that are interleaved with a ray's samples.
//
// Let C(z) and A(z) be the boxes' own colour and alpha up to the depth z. Summed by splat, the V of
// interleave.h is an alpha blend of the values C(z) + (A(∞) - A(z)) shade, over the background C(∞). So the
// ray is marched once more for C and A, and that blend is differentiated from front to back.
#pragma once

#include "mvp/march_bwd.h"

namespace rk::mvp {

struct SplatGradient {
  gaussians3d::Splat splat;
  Float3 color;
};

// The backward pass of one ray's splats. Its functions call emit(fragment, gradient) for those that are done.
class SplatBackward {
 public:
  SplatBackward() = default;

  // Also ends the ray as `Trail` does.
  RK_HD SplatBackward(const Inputs& in, Ray& ray, const SavedForBackward& kept, const Gradients& grad,
                      int index)
      : cursor_(in, ray, index), upstream_(Trail(ray, kept, grad, index).grad_shade) {
    if (index < 0) return;
    const Ending& ending = kept.endings[index];
    total_alpha_ = ending.alpha(), mean_step_ = ending.mean_step, depth_stride_ = ray.depth_stride;
    behind_ = dot(xyz(upstream_), kept.colors[index]);
    if (cursor_.is_done()) ray.end = 0;
  }

  // Takes the samples in the order of the forward pass. Returns whether the ray has no more to give.
  template <class Emit>
  RK_HD bool take(const Sample& sample, int step, Emit emit) {
    if (step != step_) finish_step(emit), follows_step_ = step == step_ + 1, step_ = step;
    const bool saturates = !(alpha_ + step_alpha_ + sample.alpha < 1.f);
    const float weight = saturates ? 1.f - (alpha_ + step_alpha_) : sample.alpha;
    step_value_ += weight * value_of(sample.shade(step)), step_alpha_ += weight;
    return saturates || cursor_.is_done();
  }

  // Returns the gradients of the ray's `depth` and `depth_stride`, which place the splats among the steps.
  template <class Emit>
  RK_HD Vec2<float> finish(Emit emit) {
    finish_step(emit);
    return grad_depths_;
  }

 private:
  // Steps count from their mean, which keeps their differences' digits and leaves their total at zero.
  RK_HD float value_of(Float4 shade) const {
    return sum_xyzw(upstream_ * with_w(shade, shade[3] - mean_step_));
  }

  template <class Emit>
  RK_HD void finish_step(Emit emit) {
    using namespace gaussians3d;
    if (step_ < 0) return;
    cursor_.advance(step_, [&](const SplatFragment& fragment) {
      const float fraction = fragment.step_fraction(step_), weight = fragment.weight();
      const float own = value_of(fragment.shade), hidden = total_alpha_ - (alpha_ + fraction * step_alpha_);
      const float value = value_ + fraction * step_value_ + hidden * own;
      behind_ -= weight * value;
      const float grad_alpha = fragment.transmittance * value - behind_ / (1.f - fragment.alpha);
      const Float4 grad_shade = upstream_ * (weight * hidden);
      const bool in_step = follows_step_ || fraction > 0.f;  // also on a border, however that rounds
      const float slope = in_step ? weight * (step_value_ - step_alpha_ * own) : 0.f;
      const float grad_depth = (grad_shade[3] + slope) / depth_stride_;
      grad_depths_.x -= grad_depth, grad_depths_.y -= grad_depth * fragment.shade[3];
      const float moments[kMoments] = {fragment.alpha < kMaxAlpha ? fragment.alpha * grad_alpha : 0.f};
      emit(fragment,
           SplatGradient{local_conic_vjp(fragment.local_conic, fragment.dx, fragment.dy, moments, grad_depth),
                         xyz(grad_shade)});
    });
    value_ += step_value_, alpha_ += step_alpha_, step_value_ = step_alpha_ = 0.f;
  }

  SplatCursor cursor_;
  Float4 upstream_;
  float total_alpha_ = 0.f, mean_step_ = 0.f, depth_stride_ = 0.f;
  // All values are dotted with `upstream_`.
  float behind_ = 0.f;                         // what the blend has behind the latest splat
  float value_ = 0.f, alpha_ = 0.f;            // C and A before the step
  float step_value_ = 0.f, step_alpha_ = 0.f;  // and what the step adds
  int step_ = -1;
  bool follows_step_ = false;  // whether the step before this one had samples
  Vec2<float> grad_depths_ = {};
};

// Each device's driver. It adds to `grad.splats` and `grad.splat_colors`, and writes `sums.depths`. Without
// memory it only takes its scratch.
template <class Backend>
void splat_backward(const Device& device, const Inputs& in, OpMemory& memory, const SavedForBackward& kept,
                    const Sums& sums, const Gradients& grad);
template <>
void splat_backward<Cpu>(const Device&, const Inputs&, OpMemory&, const SavedForBackward&, const Sums&,
                         const Gradients&);
template <>
void splat_backward<Cuda>(const Device&, const Inputs&, OpMemory&, const SavedForBackward&, const Sums&,
                          const Gradients&);

}  // namespace rk::mvp
