// The update of one Gaussian in the fused fit, for both devices.
//
// Adam steps in the Gaussian's own whitened frame (u, v), so one set of rates suits every size. There the
// sums of math.h are the gradient as they stand: kU and kV for a shift, kUU and kVV for a stretch, kUV for a
// shear. RGB steps in luma and chroma, as chroma varies far less.
#pragma once

#include "gaussians2d/math.h"

namespace rk::gaussians2d {

template <int C>
struct alignas(C == 3 ? 16 : 4) Gaussian {
  Ellipse ellipse;
  float color[C];
};

template <int C>
constexpr int kParameters = kColor + C;

struct FitSettings {
  float shift_rate, shape_rate;  // in sigmas, and as a share of the size
  float luma_rate, chroma_rate;  // in units of the target's peak
  float bold_area;               // pixels, for all Gaussians together; see apply_step
  float least_color_scale;       // the share of those rates that the faintest Gaussians take
  float beta1, beta2;
  float min_sigma, max_sigma;  // pixels
  float cutoff;                // sigmas
};

// The transpose of the basis in which apply_step moves the colour.
template <int C, class F>
RK_HD void to_luma_chroma(F* sums) {
  if constexpr (C >= 3) {
    const F red = sums[kColor], green = sums[kColor + 1], blue = sums[kColor + 2];
    sums[kColor] = red + green + blue;
    sums[kColor + 1] = red - blue;
    sums[kColor + 2] = 0.5f * (red + blue) - green;
  }
}

// Updates the moments and returns the direction of descent.
RK_HD float adam(float gradient, float& mean, float& square, float beta1, float beta2) {
  constexpr float kTiny = 1e-30f;
  mean = beta1 * mean + (1.f - beta1) * gradient;
  square = beta2 * square + (1.f - beta2) * gradient * gradient;
  return -mean / std::sqrt(square + kTiny);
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
  const float most = 1.f / (s.min_sigma * s.min_sigma), least = 1.f / (s.max_sigma * s.max_sigma);
  // The smaller eigenvalue is determinant / (mid + gap); mid - gap would cancel for a needle.
  if (mid + gap <= most && determinant >= least * (mid + gap)) return;
  const float high = clamp(mid + gap, least, most), low = clamp(determinant / (mid + gap), least, most);
  const float squeeze = vmin(0.5f * (high - low) / gap, 1.f);
  e.a = std::sqrt(vmax(0.5f * (high + low) + (xx - mid) * squeeze, low));
  e.b = xy * squeeze / e.a;
  e.c = std::sqrt(high * low) / e.a;
}

// Where the target's highlights are far above the rest, a Gaussian's colour moves in step with its own size.
constexpr float kScalePerColor = 8.f;

// exp(-x), to second order.
RK_HD float shrink(float x) { return 1.f - x + 0.5f * x * x; }

// A large Gaussian's jitter spoils the work of all the small ones on top of it. So where the product of its
// sigmas, 1 / (a·c), is above its part of the bold area, its step shrinks as its width grows.
template <int C>
RK_HD void apply_step(Gaussian<C>& g, const float* direction, float gain, int count, const FitSettings& s) {
  Ellipse& e = g.ellipse;
  gain *= std::sqrt(vmin(s.bold_area / float(count) * e.a * e.c, 1.f));
  const float shift = gain * s.shift_rate, reshape = gain * s.shape_rate;
  const float dy = shift * direction[kV] / e.c, shrink_u = shrink(reshape * direction[kUU]);
  e.x += (shift * direction[kU] - e.b * dy) / e.a;
  e.y += dy;
  e.a *= shrink_u;
  e.b = (e.b - reshape * direction[kUV] * e.c) * shrink_u;
  e.c *= shrink(reshape * direction[kVV]);
  clamp_axes(e, s);

  float brightest = 0.f;
  for (int k = 0; k < C; ++k) brightest = vmax(std::fabs(g.color[k]), brightest);
  const float scale = gain * clamp(kScalePerColor * brightest, s.least_color_scale, 1.f);
  const float* tone = direction + kColor;
  if constexpr (C >= 3) {
    const float luma = scale * s.luma_rate * tone[0];
    const float orange = scale * s.chroma_rate * tone[1], purple = scale * s.chroma_rate * tone[2];
    g.color[0] += luma + orange + 0.5f * purple;
    g.color[1] += luma - purple;
    g.color[2] += luma - orange + 0.5f * purple;
  }
  for (int k = C >= 3 ? 3 : 0; k < C; ++k) g.color[k] += scale * s.luma_rate * tone[k];
}

}  // namespace rk::gaussians2d
