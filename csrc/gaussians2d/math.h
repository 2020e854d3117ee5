// The maths of an additive 2D Gaussian, forward and backward, for both devices.
#pragma once

#include "core/common.h"

namespace rk::gaussians2d {

// The weight at a pixel is exp(-q / 2), with q = u² + v², u = a·dx + b·dy and v = c·dy.
// (dx, dy) is the pixel's (column, row) minus (x, y); a and c are positive.
// v is constant along a row and u is linear in it, which is what the kernels' row walks rely on.
struct Ellipse {
  float x, y, a, b, c;
};

// exp(-q / 2) = 2^(q · kFalloffExponent)
constexpr float kFalloffExponent = -0.72134752f;

// Past 13 sigmas the weight is under 2^-121, and soon no normal float.
constexpr float kWidestCutoff = 13.f;

// The pixels of `limits` in the rectangle around the ellipse q = reach².
RK_HD PixelBox bounds(const Ellipse& e, float reach, const PixelBox& limits) {
  const float half_height = reach / e.c, half_width = half_height * std::sqrt(e.b * e.b + e.c * e.c) / e.a;
  const Span columns = span_around(e.x, half_width, {limits.left, limits.right});
  const Span rows = span_around(e.y, half_height, {limits.top, limits.bottom});
  return {columns.first, rows.first, columns.last, rows.last};
}

// A Gaussian's whole gradient follows from these sums over its pixels. With G the gradient at a pixel,
// w the weight and t = w · (G · color), they are Σ t·u, Σ t·v, Σ t·u², Σ t·v², Σ t·u·v, then Σ w·G by
// channel.
enum Sum { kU, kV, kUU, kVV, kUV, kColor };

// Kernels keep up to this many channels in registers, and take a pass for each such group.
constexpr int kChannelGroup = 4;

// Calls body(width, first_channel) for each group of channels; `width` is a compile-time constant.
template <class Body>
void for_each_channel_group(int channels, Body body) {
  for (int first = 0; first < channels; first += kChannelGroup) {
    with_constant<1, kChannelGroup>(channels - first, [&](auto width) { body(width, first); });
  }
}

// Room for the sums of C channels, in whole groups of eight: both devices add up eight at a time.
template <int C>
constexpr int kSums = (kColor + C + 7) / 8 * 8;

// Adds one pixel (F is float) or a vector of them.
template <int C, class F>
RK_HD void add_pixel(F* sums, const float* color, F u, F v, F weight, const F* gradient) {
  F t = gradient[0] * color[0];
  for (int k = 1; k < C; ++k) t += gradient[k] * color[k];
  t *= weight;
  const F tu = t * u, tv = t * v;
  sums[kU] += tu;
  sums[kV] += tv;
  sums[kUU] += tu * u;
  sums[kVV] += tv * v;
  sums[kUV] += tu * v;
  for (int k = 0; k < C; ++k) sums[kColor + k] += weight * gradient[k];
}

template <int C>
RK_HD bool all_finite(const float* sums) {
  float zero = 0.f;
  for (int k = 0; k < kColor + C; ++k) zero += sums[k] - sums[k];
  return zero == 0.f;
}

// The gradient of a pixel that the Gaussian did not draw meets a weight of zero, which is NaN unless it is
// finite. So sums that are not finite are gathered again, with the pixels' gradients masked by this.
// The two passes may round q to either side of the cut-off, so on that rim only finite gradients pass.
template <class F>
RK_HD F masked_gradient(F gradient, F q, float cutoff) {
  constexpr float kInsideRim = 0.999f;
  const float limit = cutoff * cutoff;
  return q <= kInsideRim * limit || (q <= limit && gradient - gradient == 0.f) ? gradient : F{};
}

// The covariance is L·Lᵀ with L = [[l11, 0], [l21, l22]]; any signs.
struct Cholesky {
  float l11, l21, l22;
};

// Writing the offset as L·(p, r) gives q = p² + r², and (u, v) is (p, r) turned: with σy = |(l21, l22)|,
//   v = dy / σy = sin·p + cos·r,   u = ±(cos·p - sin·r),   where (sin, cos) = (l21, l22) / σy
// and the sign, that of l11·l22, makes `a` positive.
struct Turn {
  float sigma_y, sin, cos, sign;
};

RK_HD Turn turn_of(const Cholesky& l) {
  const float larger = vmax(std::fabs(l.l21), std::fabs(l.l22));  // keeps the squares in range
  const float across = l.l21 / larger, along = l.l22 / larger;
  const float length = std::sqrt(across * across + along * along);
  return {larger * length, across / length, along / length, (l.l11 < 0) == (l.l22 < 0) ? 1.f : -1.f};
}

// Substitutes p = dx / l11 and r = (dy - l21·p) / l22 into the above.
RK_HD Ellipse ellipse_of(const Cholesky& l, const Turn& turn) {
  return {0.f, 0.f, turn.sign / (turn.cos * l.l11), -turn.sign * turn.sin / l.l22, 1.f / turn.sigma_y};
}

struct ShapeGradient {
  float x, y;
  Cholesky factor;
};

// Moving the centre by (mx, my) changes -q/2 by gx·mx + gy·my, where (gx, gy) = (a·u, b·u + c·v).
// Changing L by dL moves a pixel's offset as the centre's moving by dL·(p, r) would, so the factor's gradient
// is Σ t·(gx·p, gy·p, gy·r), with (p, r) from turning (u, v) back.
RK_HD ShapeGradient ellipse_vjp(const Cholesky& l, const float* sums) {
  const Turn turn = turn_of(l);
  const Ellipse e = ellipse_of(l, turn);
  const float p_per_u = turn.sign * turn.cos, r_per_u = -turn.sign * turn.sin;
  const float up = p_per_u * sums[kUU] + turn.sin * sums[kUV],
              vp = p_per_u * sums[kUV] + turn.sin * sums[kVV];
  const float ur = r_per_u * sums[kUU] + turn.cos * sums[kUV],
              vr = r_per_u * sums[kUV] + turn.cos * sums[kVV];
  return {
      e.a * sums[kU], e.b * sums[kU] + e.c * sums[kV], {e.a * up, e.b * up + e.c * vp, e.b * ur + e.c * vr}};
}

// GSASR's shape: the standard deviations along x and y, and their correlation.
struct SigmaRho {
  float sigma_x, sigma_y, rho;

  // sqrt(1 - ρ²), without the cancellation near |ρ| = 1.
  RK_HD float uncorrelated() const { return std::sqrt((1.f - rho) * (1.f + rho)); }
};

RK_HD Cholesky cholesky_of(const SigmaRho& s) {
  return {s.sigma_x, s.rho * s.sigma_y, s.uncorrelated() * s.sigma_y};
}

RK_HD SigmaRho cholesky_vjp(const SigmaRho& s, const Cholesky& grad) {
  const float rest = s.uncorrelated();
  return {grad.l11, s.rho * grad.l21 + rest * grad.l22, s.sigma_y * (grad.l21 - s.rho / rest * grad.l22)};
}

}  // namespace rk::gaussians2d
