// The maths of an additive 2D Gaussian, forward and backward, for both devices.
#pragma once

#include "core/common.h"

namespace rk::gaussians2d {

// A Gaussian's centre and factored conic. The weight at a pixel is exp(-q / 2), with q = u² + v², u = a·dx +
// b·dy and v = c·dy. (dx, dy) is the pixel's (column, row) minus (x, y); a and c are positive. v is constant
// along a row and u is linear in it, which the kernels' row traversals rely on.
struct Ellipse {
  float x, y, a, b, c;
};

// exp(-q / 2) = 2^(q · kFalloffExponent)
constexpr float kFalloffExponent = -0.72134752f;

// Past 13 sigmas the weight is under 2^-121, and soon no normal float.
constexpr float kMaxCutoff = 13.f;

// The bounding box of the ellipse q = radius², clipped to `limits`.
RK_HD PixelBox bounds(const Ellipse& e, float radius, const PixelBox& limits) {
  const float half_height = radius / e.c, half_width = half_height * std::sqrt(e.b * e.b + e.c * e.c) / e.a;
  const Span columns = span_around(e.x, half_width, {limits.left, limits.right});
  const Span rows = span_around(e.y, half_height, {limits.top, limits.bottom});
  return {columns.first, rows.first, columns.last, rows.last};
}

// The sigmas along the principal axes, and the first axis's angle in radians, from +x towards +y.
template <class Real>
struct Axes {
  Real major, minor, angle;
};

// The inverse covariance is [[a², ab], [ab, b² + c²]]. Its larger eigenvalue belongs to the minor axis, and
// the product of the two is (ac)².
template <class Real>
RK_HD Axes<Real> to_axes(const Ellipse& e) {
  const Real a = e.a, b = e.b, c = e.c, xy = a * b, half_difference = (b * b + c * c - a * a) / 2;
  const Real root =
      std::sqrt(a * a + half_difference + std::sqrt(half_difference * half_difference + xy * xy));
  return {root / (a * c), 1 / root, std::atan2(-xy, half_difference) / 2};
}

// The inverse of to_axes. Either sigma may be the larger.
template <class Real>
RK_HD Ellipse from_axes(float x, float y, const Axes<Real>& axes) {
  const Real u = 1 / (axes.major * axes.major), v = 1 / (axes.minor * axes.minor);
  const Real cosine = std::cos(axes.angle), sine = std::sin(axes.angle);
  const Real a = std::sqrt(u * cosine * cosine + v * sine * sine);
  return {x, y, float(a), float((u - v) * cosine * sine / a), float(std::sqrt(u * v) / a)};
}

// A Gaussian's whole gradient follows from these sums over its pixels. With G the gradient at a pixel,
// w the weight and t = w · (G · color), they are Σ t·u, Σ t·v, Σ t·u², Σ t·v², Σ t·u·v, then Σ w·G by
// channel.
enum GradientSum { kU, kV, kUU, kVV, kUV, kColor };

// Kernels keep up to this many channels in registers, and take a pass for each such group.
constexpr int kChannelGroup = 4;

// Calls body(width, first_channel) for each group of channels; `width` is a compile-time constant.
template <class Body>
void for_each_channel_group(int channels, Body body) {
  for (int first = 0; first < channels; first += kChannelGroup) {
    with_constant<1, kChannelGroup>(channels - first, [&](auto width) { body(width, first); });
  }
}

// The number of sums for C channels, padded to a multiple of eight: both devices reduce eight at a time.
template <int C>
constexpr int kSums = (kColor + C + 7) / 8 * 8;

// Adds one pixel (F is float), or a vector of them, to the sums.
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

// A pixel's gradient, or zero outside the cut-off. There it meets a weight of zero, which gives NaN unless it
// is finite. So sums that are not finite are gathered again, with the gradients masked by this. The two
// passes may round q to either side of the cut-off, so on that rim only finite gradients pass.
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

// The rotation between two whitened frames. Writing the offset as L·(p, r) gives q = p² + r², and (u, v) is
// (p, r) rotated: with σy = |(l21, l22)|,
//   v = dy / σy = sin·p + cos·r,   u = ±(cos·p - sin·r),   where (sin, cos) = (l21, l22) / σy
// and the sign, that of l11·l22, makes `a` positive.
struct UvRotation {
  float sigma_y, sin, cos, sign;
};

RK_HD UvRotation uv_rotation(const Cholesky& l) {
  const float larger = vmax(std::fabs(l.l21), std::fabs(l.l22));  // keeps the squares in range
  const float scaled_l21 = l.l21 / larger, scaled_l22 = l.l22 / larger;
  const float length = std::sqrt(scaled_l21 * scaled_l21 + scaled_l22 * scaled_l22);
  return {larger * length, scaled_l21 / length, scaled_l22 / length, (l.l11 < 0) == (l.l22 < 0) ? 1.f : -1.f};
}

// The ellipse, centred at the origin: substitutes p = dx / l11 and r = (dy - l21·p) / l22 into the above.
RK_HD Ellipse ellipse_from_cholesky(const Cholesky& l, const UvRotation& rotation) {
  return {0.f, 0.f, rotation.sign / (rotation.cos * l.l11), -rotation.sign * rotation.sin / l.l22,
          1.f / rotation.sigma_y};
}

struct ShapeGradient {
  float x, y;
  Cholesky factor;
};

// The gradients of the centre and the Cholesky factor, from the sums. Moving the centre by (mx, my) changes
// -q/2 by gx·mx + gy·my, where (gx, gy) = (a·u, b·u + c·v). Changing L by dL moves a pixel's offset as moving
// the centre by dL·(p, r) would, so the factor's gradient is Σ t·(gx·p, gy·p, gy·r), with (p, r) from
// rotating (u, v) back.
RK_HD ShapeGradient ellipse_vjp(const Cholesky& l, const float* sums) {
  const UvRotation rotation = uv_rotation(l);
  const Ellipse e = ellipse_from_cholesky(l, rotation);
  const float p_per_u = rotation.sign * rotation.cos, r_per_u = -rotation.sign * rotation.sin;
  const float up = p_per_u * sums[kUU] + rotation.sin * sums[kUV],
              vp = p_per_u * sums[kUV] + rotation.sin * sums[kVV];
  const float ur = r_per_u * sums[kUU] + rotation.cos * sums[kUV],
              vr = r_per_u * sums[kUV] + rotation.cos * sums[kVV];
  return {
      e.a * sums[kU], e.b * sums[kU] + e.c * sums[kV], {e.a * up, e.b * up + e.c * vp, e.b * ur + e.c * vr}};
}

// GSASR's shape: the standard deviations along x and y, and their correlation.
struct SigmaRho {
  float sigma_x, sigma_y, rho;

  // sqrt(1 - ρ²), without the cancellation near |ρ| = 1.
  RK_HD float sqrt_one_minus_rho2() const { return std::sqrt((1.f - rho) * (1.f + rho)); }
};

RK_HD Cholesky cholesky_from_sigma_rho(const SigmaRho& s) {
  return {s.sigma_x, s.rho * s.sigma_y, s.sqrt_one_minus_rho2() * s.sigma_y};
}

RK_HD SigmaRho cholesky_vjp(const SigmaRho& s, const Cholesky& grad) {
  const float root = s.sqrt_one_minus_rho2();
  return {grad.l11, s.rho * grad.l21 + root * grad.l22, s.sigma_y * (grad.l21 - s.rho / root * grad.l22)};
}

}  // namespace rk::gaussians2d
