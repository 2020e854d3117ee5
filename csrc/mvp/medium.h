// What the boxes hold: their grids, their fade, and the opacity of a sample with its gradient.
//
// The kernels are written on a medium, which offers:
//   of(box)      the `Material` that the box is sampled with
//   stride(box)  a power of two; the box has a sample at the steps that are multiples of it
//   Foreground   what may lie in front of a sample (interleave.h)
#pragma once

#include "mvp/interleave.h"
#include "mvp/math.h"

namespace rk::mvp {

struct Sample {
  Lookup warp, voxel;
  Fade fade;
  float alpha;

  RK_HD Float4 shade(int step) const { return with_w(voxel.value, step); }

  // One that is not finite counts as empty space.
  RK_HD bool usable() const { return is_finite(sum_xyz(voxel.value) + alpha); }
};

struct SampleGradient {
  Float4 voxel, warp, local;  // of the two values that were looked up, and of y
};

// `Warped` is a bool, or a constant of one.
template <class Warped>
struct Material {
  Lattice<kTemplateChannels> templates;
  Lattice<kWarpChannels> warps;
  float fade_scale, fade_exponent, step;
  Warped warped;

  RK_HD Sample at(int box, Float4 y) const {
    const Fade fade(y, fade_scale, fade_exponent);
    if (warped) {
      const Lookup warp = warps.at<Linear>(box, y), voxel = templates.at<Padded>(box, warp.value);
      const float nan_if_lost = 0.f * sum_xyz(warp.value);
      return {warp, voxel, fade, voxel.value[3] * fade.value * step + nan_if_lost};
    }
    const Lookup voxel = templates.at<Linear>(box, y);
    return {Lookup{}, voxel, fade, voxel.value[3] * fade.value * step};
  }

  RK_HD SampleGradient at_vjp(const Sample& sample, Float4 grad_color, float grad_alpha) const {
    const Float4 grad_voxel = with_w(grad_color, grad_alpha * sample.fade.value * step);
    const Float4 grad_place = templates.at_vjp(sample.voxel, grad_voxel);
    const Float4 grad_local = warped ? warps.at_vjp(sample.warp, grad_place) : grad_place;
    return {grad_voxel, grad_place, grad_local + sample.fade.log_slope * (grad_alpha * sample.alpha)};
  }
};

// Boxes that all have the same sizes of grids and the same fade, with nothing between them.
template <bool Warped>
class UniformMedium {
 public:
  using Foreground = NoForeground;
  static constexpr bool kUniform = true;

  explicit UniformMedium(const Inputs& in)
      : material_{{in.boxes.templates.values, in.boxes.templates.grid, 0},
                  {in.boxes.warps.values, in.boxes.warps.grid, 0},
                  in.boxes.fade_scale,
                  in.boxes.fade_exponent,
                  in.sight.step} {}

  RK_HD const auto& of(int) const { return material_; }
  RK_HD static constexpr int stride(int) { return 1; }

 private:
  Material<std::bool_constant<Warped>> material_;
};

// Boxes that each have a layout of their own, and perhaps splats between their samples.
class MixedMedium {
 public:
  using Foreground = SplatForeground;
  static constexpr bool kUniform = false;

  explicit MixedMedium(const Inputs& in)
      : layouts_(in.boxes.layouts),
        templates_(in.boxes.templates.values),
        warps_(in.boxes.warps.values),
        step_(in.sight.step) {}

  RK_HD Material<bool> of(int box) const {
    const BoxLayout layout = layouts_[box];
    return {{templates_, layout.templates, layout.first_box},
            {warps_, layout.warps, layout.first_box},
            layout.fade_scale,
            layout.fade_exponent,
            step_ * layout.stride,
            layout.warps.width > 0};
  }
  RK_HD int stride(int box) const { return layouts_[box].stride; }

 private:
  const BoxLayout* layouts_;
  const float *templates_, *warps_;
  float step_;
};

// The first multiple of a stride from this step on.
RK_HD int align_step(int step, int stride) { return (step + stride - 1) & -stride; }

template <class Medium>
RK_HD bool has_sample(const Medium& medium, int box, int step) {
  return (step & (medium.stride(box) - 1)) == 0;
}

// The stride that meets every sample of these boxes.
template <class Medium>
RK_HD int min_stride(const Medium& medium, const int* boxes, int count) {
  if constexpr (Medium::kUniform) {
    return 1;
  } else {
    int least = kMaxStride;
    for (int k = 0; k < count; ++k) least = vmin(medium.stride(boxes[k]), least);
    return least;
  }
}

template <class Body>
void with_medium(const Inputs& in, Body body) {
  if (in.boxes.layouts) return body(MixedMedium(in));
  in.boxes.warps.values ? body(UniformMedium<true>(in)) : body(UniformMedium<false>(in));
}

}  // namespace rk::mvp
