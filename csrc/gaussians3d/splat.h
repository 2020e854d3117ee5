// A Gaussian as one image sees it: what projection makes, and blending takes.
#pragma once

#include "core/real.h"

namespace rk::gaussians3d {

// A splat adds nothing where its alpha is under kMinAlpha, and its alpha is capped at kMaxAlpha.
constexpr float kMinAlpha = 1.f / 255, kLogMinAlpha = -7.99435343686f, kMaxAlpha = 0.99f;

// √(log₂(e) / 2), which turns standard deviations into the units of u and v below.
constexpr float kSigmasToBits = 0.84932180029f;

// At the offset (dx, dy) from its centre, alpha is 2^(log_opacity - u² - v²), with u = a dx + b dy and
// v = c dy. Unlike the inverse covariance, this triangular factor of it does not cancel along a needle.
// One that is culled is all zeros. A splat's gradient has the same form.
template <class T>
struct alignas(4 * sizeof(T)) SplatOf {
  T x, y;  // in pixels, whose centres are at +0.5
  T a, b, c;
  T log_opacity;  // to base 2
  T depth;
  T opacity;  // for the caller; blending reads the logarithm

  template <class Visit>
  RK_HD void for_each(Visit visit) {
    visit(x, 0), visit(y, 1), visit(a, 2), visit(b, 3), visit(c, 4);
    visit(log_opacity, 5), visit(depth, 6), visit(opacity, 7);
  }
};

using Splat = SplatOf<float>;
constexpr int kSplatSize = sizeof(Splat) / sizeof(float);

}  // namespace rk::gaussians3d
