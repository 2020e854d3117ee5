// The backward pass of the splats that are interleaved with a ray's samples.
//
// Let C(z) and A(z) be the primitives' own colour and alpha up to the depth z. Summed by splat, the V of
// interleave.h alpha-composites the values C(z) + (A(∞) - A(z)) rgb_step over the background C(∞). So the ray
// is marched once more for C and A, and that compositing is differentiated from front to back.
#pragma once

#include "mvp/march_bwd.h"

namespace rk::mvp {

struct SplatGradient {
  gaussians3d::Splat splat;
  Float3 color;
};

// The backward pass of one ray's splats. Its functions call emit(fragment, gradient) for each finished splat.
class SplatBackward {
 public:
  SplatBackward() = default;

  // Also terminates the ray, as `RayOutputGrad` does.
  RK_HD SplatBackward(const Inputs& in, Ray& ray, const SavedForBackward& saved, const Gradients& grad,
                      int index)
      : cursor_(in, ray, index), grad_rgb_step_(RayOutputGrad(ray, saved, grad, index).grad_rgb_step) {
    if (index < 0) return;
    const RayTermination& termination = saved.terminations[index];
    total_alpha_ = termination.alpha(), mean_step_ = termination.mean_step, depth_delta_ = ray.depth_delta;
    behind_ = dot(xyz(grad_rgb_step_), saved.colors[index]);
    if (cursor_.is_done()) ray.end = 0;
  }

  // Adds a sample; they come in the forward pass's order. Returns whether the ray needs no more.
  template <class Emit>
  RK_HD bool add_sample(const Sample& sample, int step, Emit emit) {
    if (step != step_) finish_step(emit), follows_step_ = step == step_ + 1, step_ = step;
    const bool saturates = !(alpha_ + step_alpha_ + sample.alpha < 1.f);
    const float weight = saturates ? 1.f - (alpha_ + step_alpha_) : sample.alpha;
    step_value_ += weight * contract(sample.rgb_step(step)), step_alpha_ += weight;
    return saturates || cursor_.is_done();
  }

  // Returns the gradients of the ray's `depth` and `depth_delta`, which position the splats among the steps.
  template <class Emit>
  RK_HD Vec2<float> finish(Emit emit) {
    finish_step(emit);
    return grad_depths_;
  }

 private:
  // Dots an rgb_step with the ray's gradient. Steps count from their mean, which avoids cancellation in their
  // differences and leaves their total at zero.
  RK_HD float contract(Float4 rgb_step) const {
    return sum_xyzw(grad_rgb_step_ * with_w(rgb_step, rgb_step[3] - mean_step_));
  }

  template <class Emit>
  RK_HD void finish_step(Emit emit) {
    using namespace gaussians3d;
    if (step_ < 0) return;
    cursor_.advance(step_, [&](const SplatFragment& fragment) {
      const float fraction = fragment.step_fraction(step_), weight = fragment.weight();
      const float splat_value = contract(fragment.rgb_step),
                  alpha_behind = total_alpha_ - (alpha_ + fraction * step_alpha_);
      const float value = value_ + fraction * step_value_ + alpha_behind * splat_value;
      behind_ -= weight * value;
      const float grad_alpha = fragment.transmittance * value - behind_ / (1.f - fragment.alpha);
      const Float4 grad_rgb_step = grad_rgb_step_ * (weight * alpha_behind);
      const bool in_step = follows_step_ || fraction > 0.f;  // also on a border, however that rounds
      const float grad_fraction = in_step ? weight * (step_value_ - step_alpha_ * splat_value) : 0.f;
      const float grad_depth = (grad_rgb_step[3] + grad_fraction) / depth_delta_;
      grad_depths_.x -= grad_depth, grad_depths_.y -= grad_depth * fragment.rgb_step[3];
      const float moments[kMoments] = {fragment.alpha < kMaxAlpha ? fragment.alpha * grad_alpha : 0.f};
      emit(fragment,
           SplatGradient{local_conic_vjp(fragment.local_conic, fragment.dx, fragment.dy, moments, grad_depth),
                         xyz(grad_rgb_step)});
    });
    value_ += step_value_, alpha_ += step_alpha_, step_value_ = step_alpha_ = 0.f;
  }

  SplatCursor cursor_;
  Float4 grad_rgb_step_;
  float total_alpha_ = 0.f, mean_step_ = 0.f, depth_delta_ = 0.f;
  // All values are dotted with `grad_rgb_step_`.
  float behind_ = 0.f;                         // what is composited behind the latest splat
  float value_ = 0.f, alpha_ = 0.f;            // C and A before the step
  float step_value_ = 0.f, step_alpha_ = 0.f;  // and what the step adds
  int step_ = -1;
  bool follows_step_ = false;  // whether the step before this one had samples
  Vec2<float> grad_depths_ = {};
};

// The CPU's driver. It adds to `grad.splats` and `grad.splat_colors`, and writes `sums.depths`. In a dry run
// it only sizes its scratch.
void splat_backward(const Device& device, const Inputs& in, OpMemory& memory, const SavedForBackward& saved,
                    const GradSums& sums, const Gradients& grad);

}  // namespace rk::mvp
