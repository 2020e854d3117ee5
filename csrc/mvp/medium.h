// MVP's payloads: a primitive's template, warp field and opacity fade, sampled at a point, with the gradient.
//
// The kernels are templates on a medium, which offers:
//   payload(primitive)  the `Payload` that the primitive is sampled from
//   stride(primitive)   a power of two; the primitive has a sample at the steps that are multiples of it
//   Foreground          what may lie in front of a sample (interleave.h)
#pragma once

#include "mvp/interleave.h"
#include "mvp/math.h"

namespace rk::mvp {

// A payload evaluated at one point, with the intermediates that its gradient needs.
struct Sample {
  GridSample warp, voxel;
  OpacityFade fade;
  float alpha;

  RK_HD Float4 rgb_step(int step) const { return with_w(voxel.value, step); }

  // A sample that is not finite counts as empty space.
  RK_HD bool valid() const { return is_finite(sum_xyz(voxel.value) + alpha); }
};

struct SampleGradient {
  Float4 voxel, warp, local;  // of the template's value, of the warp field's, and of y
};

// A sampler of primitives' templates and warp fields, with their fade. `Warped` is bool or bool_constant.
template <class Warped>
struct Payload {
  GridSampler<kTemplateChannels> templates;
  GridSampler<kWarpChannels> warps;
  float fade_scale, fade_exponent, step_size;
  Warped warped;

  RK_HD Sample sample(int primitive, Float4 y) const {
    const OpacityFade fade(y, fade_scale, fade_exponent);
    if (warped) {
      const GridSample warp = warps.sample<LinearWeights>(primitive, y),
                       voxel = templates.sample<ZeroPaddedWeights>(primitive, warp.value);
      const float nan_unless_finite = 0.f * sum_xyz(warp.value);
      return {warp, voxel, fade, voxel.value[3] * fade.value * step_size + nan_unless_finite};
    }
    const GridSample voxel = templates.sample<LinearWeights>(primitive, y);
    return {GridSample{}, voxel, fade, voxel.value[3] * fade.value * step_size};
  }

  RK_HD SampleGradient sample_vjp(const Sample& sampled, Float4 grad_color, float grad_alpha) const {
    const Float4 grad_voxel = with_w(grad_color, grad_alpha * sampled.fade.value * step_size);
    const Float4 grad_position = templates.sample_vjp(sampled.voxel, grad_voxel);
    const Float4 grad_local = warped ? warps.sample_vjp(sampled.warp, grad_position) : grad_position;
    return {grad_voxel, grad_position,
            grad_local + sampled.fade.log_derivative * (grad_alpha * sampled.alpha)};
  }
};

// A medium whose primitives all have the same grid shapes and fade, with no splats among them.
template <bool Warped>
class UniformMedium {
 public:
  using Foreground = NoForeground;
  static constexpr bool kUniform = true;

  explicit UniformMedium(const Inputs& in)
      : payload_{{in.primitives.templates.values, in.primitives.templates.grid, 0},
                 {in.primitives.warps.values, in.primitives.warps.grid, 0},
                 in.primitives.fade_scale,
                 in.primitives.fade_exponent,
                 in.ray_source.step_size} {}

  RK_HD const auto& payload(int) const { return payload_; }
  RK_HD static constexpr int stride(int) { return 1; }

 private:
  Payload<std::bool_constant<Warped>> payload_;
};

// A medium whose primitives each have their own layout, and may have splats between their samples.
class MixedMedium {
 public:
  using Foreground = SplatForeground;
  static constexpr bool kUniform = false;

  explicit MixedMedium(const Inputs& in)
      : layouts_(in.primitives.layouts),
        templates_(in.primitives.templates.values),
        warps_(in.primitives.warps.values),
        step_size_(in.ray_source.step_size) {}

  RK_HD Payload<bool> payload(int primitive) const {
    const PrimitiveLayout layout = layouts_[primitive];
    return {{templates_, layout.templates, layout.first_primitive},
            {warps_, layout.warps, layout.first_primitive},
            layout.fade_scale,
            layout.fade_exponent,
            step_size_ * layout.stride,
            layout.warps.width > 0};
  }
  RK_HD int stride(int primitive) const { return layouts_[primitive].stride; }

 private:
  const PrimitiveLayout* layouts_;
  const float *templates_, *warps_;
  float step_size_;
};

// Rounds a step up to a multiple of a stride.
RK_HD int align_step(int step, int stride) { return (step + stride - 1) & -stride; }

template <class Medium>
RK_HD bool has_sample(const Medium& medium, int primitive, int step) {
  return (step & (medium.stride(primitive) - 1)) == 0;
}

// The smallest stride of these primitives, which visits every sample of each.
template <class Medium>
RK_HD int min_stride(const Medium& medium, const int* primitives, int count) {
  if constexpr (Medium::kUniform) {
    return 1;
  } else {
    int smallest = kMaxStride;
    for (int k = 0; k < count; ++k) smallest = vmin(medium.stride(primitives[k]), smallest);
    return smallest;
  }
}

// Calls body(medium) with the medium that suits the inputs.
template <class Body>
void with_medium(const Inputs& in, Body body) {
  if (in.primitives.layouts) return body(MixedMedium(in));
  in.primitives.warps.values ? body(UniformMedium<true>(in)) : body(UniformMedium<false>(in));
}

}  // namespace rk::mvp
