// The splat: a 3D Gaussian projected into one image. Projection writes it and the rasteriser reads it. It
// holds what gsplat keeps in means2d, conics, opacities and depths.
#pragma once

#include "core/real.h"

namespace rk::gaussians3d {

// A splat adds nothing where its alpha is under kMinAlpha, and its alpha is capped at kMaxAlpha.
constexpr float kMinAlpha = 1.f / 255, kLogMinAlpha = -7.99435343686f, kMaxAlpha = 0.99f;

// √(log₂(e) / 2), which turns standard deviations into the units of u and v below.
constexpr float kSigmasToUv = 0.84932180029f;

// At the offset (dx, dy) from its centre, alpha is 2^(log_opacity - u² - v²), with u = a dx + b dy and v = c
// dy. Unlike the conic (the inverse covariance), this triangular factor of it suffers no cancellation along a
// long, thin splat. A culled splat is all zeros. A splat's gradient has the same form.
template <class T>
struct alignas(4 * sizeof(T)) SplatOf {
  T x, y;  // in pixels, whose centres are at +0.5
  T a, b, c;
  T log_opacity;  // to base 2
  T depth;
  T opacity;  // for the caller; the rasteriser reads the logarithm

  template <class Visit>
  RK_HD void for_each(Visit visit) {
    visit(x, 0), visit(y, 1), visit(a, 2), visit(b, 3), visit(c, 4);
    visit(log_opacity, 5), visit(depth, 6), visit(opacity, 7);
  }
};

using Splat = SplatOf<float>;
constexpr int kSplatSize = sizeof(Splat) / sizeof(float);

}  // namespace rk::gaussians3d
