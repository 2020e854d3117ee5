// The Adam update of one 2D Gaussian in the fused fit, for both devices.
//
// Adam steps in the Gaussian's own whitened frame (u, v), so one set of learning rates suits every size.
// There the sums of math.h are the gradient as they stand: kU and kV for a translation, kUU and kVV for a
// scaling, kUV for a shear. RGB steps in luma and chroma, as chroma varies far less.
#pragma once

#include "gaussians2d/math.h"
#include "gaussians2d/subpixel.h"

namespace rk::gaussians2d {

template <int C>
struct alignas(C == 3 ? 16 : 4) Gaussian {
  Ellipse ellipse;
  float color[C];
};

template <int C>
constexpr int kParameters = kColor + C;

struct FitSettings {
  float position_lr, shape_lr;  // in sigmas, and as a fraction of the size
  float luma_lr, chroma_lr;     // in units of the target's peak
  float full_lr_area;           // pixels, for all Gaussians together; see area_lr_scale
  float min_color_lr_scale;     // the factor on the colours' learning rates for the faintest Gaussians
  float beta1, beta2;
  float min_sigma, max_sigma;  // pixels
  float cutoff;                // sigmas
  SubpixelSettings subpixel;
};

// The ellipse among samples at `offset` from the pixel centres.
RK_HD Ellipse seen_from(Offset offset, const Ellipse& e) {
  return {e.x - 0.5f * float(offset.x), e.y - 0.5f * float(offset.y), e.a, e.b, e.c};
}

// Takes the colour's gradient into luma and chroma: the transpose of the basis that apply_step uses.
template <int C, class F>
RK_HD void to_luma_chroma(F* sums) {
  if constexpr (C >= 3) {
    const F red = sums[kColor], green = sums[kColor + 1], blue = sums[kColor + 2];
    sums[kColor] = red + green + blue;
    sums[kColor + 1] = red - blue;
    sums[kColor + 2] = 0.5f * (red + blue) - green;
  }
}

// Updates Adam's moments and returns the direction of descent.
RK_HD float adam(float gradient, float& m1, float& m2, float beta1, float beta2) {
  constexpr float kEpsilon = 1e-30f;
  m1 = beta1 * m1 + (1.f - beta1) * gradient;
  m2 = beta2 * m2 + (1.f - beta2) * gradient * gradient;
  return -m1 / std::sqrt(m2 + kEpsilon);
}

inline float adam_bias_correction(const FitSettings& s, int step) {
  return float(std::sqrt(1.0 - std::pow(double(s.beta2), step + 1)) /
               (1.0 - std::pow(double(s.beta1), step + 1)));
}

// Keeps both principal axes within [min_sigma, max_sigma]. The inverse covariance [[xx, xy], [xy, yy]] has
// eigenvalues mid ± gap; scaling its traceless part moves them and keeps the axes' directions.
RK_HD void clamp_axes(Ellipse& e, const FitSettings& s) {
  const float xx = e.a * e.a, xy = e.a * e.b, yy = e.b * e.b + e.c * e.c;
  const float mid = 0.5f * (xx + yy), gap = std::sqrt(0.25f * (xx - yy) * (xx - yy) + xy * xy);
  const float determinant = xx * e.c * e.c;
  const float max_eigenvalue = 1.f / (s.min_sigma * s.min_sigma),
              min_eigenvalue = 1.f / (s.max_sigma * s.max_sigma);
  // The smaller eigenvalue is determinant / (mid + gap); mid - gap would cancel for a long, thin Gaussian.
  if (mid + gap <= max_eigenvalue && determinant >= min_eigenvalue * (mid + gap)) return;
  const float high = clamp(mid + gap, min_eigenvalue, max_eigenvalue),
              low = clamp(determinant / (mid + gap), min_eigenvalue, max_eigenvalue);
  const float squeeze = vmin(0.5f * (high - low) / gap, 1.f);
  e.a = std::sqrt(vmax(0.5f * (high + low) + (xx - mid) * squeeze, low));
  e.b = xy * squeeze / e.a;
  e.c = std::sqrt(high * low) / e.a;
}

// The factor on a colour's learning rate is this times its magnitude, from min_color_lr_scale up to 1. So
// where the target's highlights are far above the rest, a colour's steps are in proportion to it.
constexpr float kLrScalePerColor = 8.f;

// exp(-x), to second order.
RK_HD float exp_neg(float x) { return 1.f - x + 0.5f * x * x; }

// A large Gaussian's jitter spoils the work of all the small ones on top of it. So where the product of its
// sigmas, 1 / (a·c), is above full_lr_area / count, its learning rate falls as its width grows.
RK_HD float area_lr_scale(const Ellipse& e, int count, const FitSettings& s) {
  return std::sqrt(vmin(s.full_lr_area / float(count) * e.a * e.c, 1.f));
}

RK_HD void move_ellipse(Ellipse& e, const float* direction, float lr_scale, const FitSettings& s) {
  const float position_step = lr_scale * s.position_lr, shape_step = lr_scale * s.shape_lr;
  const float dy = position_step * direction[kV] / e.c, scale_u = exp_neg(shape_step * direction[kUU]);
  e.x += (position_step * direction[kU] - e.b * dy) / e.a;
  e.y += dy;
  e.a *= scale_u;
  e.b = (e.b - shape_step * direction[kUV] * e.c) * scale_u;
  e.c *= exp_neg(shape_step * direction[kVV]);
  clamp_axes(e, s);
}

// Moves a Gaussian along Adam's `direction`.
template <int C>
RK_HD void apply_step(Gaussian<C>& g, const float* direction, float lr_scale, int count,
                      const FitSettings& s) {
  lr_scale *= area_lr_scale(g.ellipse, count, s);
  move_ellipse(g.ellipse, direction, lr_scale, s);

  float brightest = 0.f;
  for (int k = 0; k < C; ++k) brightest = vmax(std::fabs(g.color[k]), brightest);
  const float scale = lr_scale * clamp(kLrScalePerColor * brightest, s.min_color_lr_scale, 1.f);
  const float* color_direction = direction + kColor;
  if constexpr (C >= 3) {
    const float luma = scale * s.luma_lr * color_direction[0];
    const float orange = scale * s.chroma_lr * color_direction[1],
                purple = scale * s.chroma_lr * color_direction[2];
    g.color[0] += luma + orange + 0.5f * purple;
    g.color[1] += luma - purple;
    g.color[2] += luma - orange + 0.5f * purple;
  }
  for (int k = C >= 3 ? 3 : 0; k < C; ++k) g.color[k] += scale * s.luma_lr * color_direction[k];
}

}  // namespace rk::gaussians2d
