// The rate-aware update of one 2D Gaussian in the fused fit, for both devices.
//
// The loss is half the squared error plus step² times a smooth proxy for the bits that the Gaussian will take
// on the lattice of codec/quantizer.h. Its channels are already decorrelated. Adam steps in the amplitude and
// not the colour, so that the parameters are orthogonal. At the end each Gaussian is rounded to the lattice,
// when it comes near enough to a point, and frozen; those that are still free make up for its error.
#pragma once

#include "codec/quantizer.h"
#include "gaussians2d/fit_math.h"

namespace rk::gaussians2d {

// Amplitudes are in quantisation steps, m is their norm, and r is the ratio of the sigmas.
struct RateSettings {
  codec::Quantizer quantizer;
  float amplitude_weight, amplitude_floor;  // weight · ln √(m² + floor²)
  float chroma_weight, chroma_floor;        // the same of each channel after the first
  float area_weight, ratio_weight;          // -weight · ln σ1σ2, and weight · ln (r + 1/r)
  float lr_power, lr_amplitude;             // learning rates go with (1 + m² / lr_amplitude²)^(-power / 2)
};

// The amplitude of a Gaussian with a colour of 1.
RK_HD float amplitude_per_color(const Ellipse& e, const RateSettings& r) {
  return std::sqrt(kPi / (e.a * e.c)) / r.quantizer.step;
}

template <int C>
RK_HD float squared_amplitude(const Gaussian<C>& g, const RateSettings& r) {
  float sum = 0.f;
  for (int k = 0; k < C; ++k) sum += g.color[k] * g.color[k];
  return sum * amplitude_per_color(g.ellipse, r) * amplitude_per_color(g.ellipse, r);
}

// Makes the sums' gradient that of the shape at a constant amplitude. It is linear, so lanes may do it apart.
template <int C>
RK_HD void hold_amplitude(const Gaussian<C>& g, float* sums) {
  float by_log_color = 0.f;
  for (int k = 0; k < C; ++k) by_log_color += g.color[k] * sums[kColor + k];
  sums[kUU] -= 0.5f * by_log_color, sums[kVV] -= 0.5f * by_log_color;
}

// Adds `scale` times the gradient of the rate term. The inverse covariance has the trace a² + b² + c² and the
// determinant (ac)², so r + 1/r = (a² + b² + c²) / ac.
template <int C>
RK_HD void add_rate_gradient(const Gaussian<C>& g, const RateSettings& r, float scale, float* sums) {
  const Ellipse& e = g.ellipse;
  const float norm = amplitude_per_color(e, r), unit = scale * r.quantizer.step * r.quantizer.step;
  const float shared = r.amplitude_weight / (squared_amplitude(g, r) + r.amplitude_floor * r.amplitude_floor);
  for (int k = 0; k < C; ++k) {
    const float amplitude = g.color[k] * norm;
    const float own = k ? r.chroma_weight / (amplitude * amplitude + r.chroma_floor * r.chroma_floor) : 0.f;
    sums[kColor + k] += unit * (shared + own) * amplitude * norm;
  }
  const float inverse_trace = 1.f / (e.a * e.a + e.b * e.b + e.c * e.c);
  const float by_ratio = r.ratio_weight * (1.f - 2.f * e.c * e.c * inverse_trace);
  sums[kUU] -= unit * (r.area_weight + by_ratio);
  sums[kVV] -= unit * (r.area_weight - by_ratio);
  sums[kUV] -= unit * r.ratio_weight * 2.f * e.b * e.c * inverse_trace;
}

// Moves a Gaussian along Adam's `direction`. The same relative step costs a strong Gaussian more error than a
// weak one, so it takes smaller ones. The centre stays on the image, as the lattice does.
template <int C>
RK_HD void apply_rate_step(Gaussian<C>& g, const float* direction, float lr_scale, int count,
                           const FitSettings& s, const RateSettings& r) {
  Ellipse& e = g.ellipse;
  const float norm = amplitude_per_color(e, r);
  const float size = std::sqrt(squared_amplitude(g, r) + r.lr_amplitude * r.lr_amplitude);
  lr_scale *= area_lr_scale(e, count, s) * std::pow(size / r.lr_amplitude, -r.lr_power);
  move_ellipse(e, direction, lr_scale, s);
  e.x = clamp(e.x, -0.5f, float(r.quantizer.width) - 0.5f);
  e.y = clamp(e.y, -0.5f, float(r.quantizer.height) - 0.5f);
  const float inverse_norm = 1.f / amplitude_per_color(e, r);
  for (int k = 0; k < C; ++k) {
    const float step = lr_scale * size * (k ? s.chroma_lr : s.luma_lr);
    g.color[k] = (g.color[k] * norm + step * direction[kColor + k]) * inverse_norm;
  }
}

// Rounds a Gaussian to the lattice if the squared error, in steps, is within `tolerance`. Returns whether.
template <int C>
RK_HD bool try_rounding(Gaussian<C>& g, float tolerance, const RateSettings& r) {
  float error = 0.f;
  const codec::Code code = r.quantizer.quantize<C>(g.ellipse, g.color, error);
  if (error > tolerance) return false;
  const codec::Quantizer::Values values = r.quantizer.dequantize(code);
  g.ellipse = from_axes(values.x, values.y, values.axes);
  for (int k = 0; k < C; ++k) g.color[k] = float(code.amplitude[k]) * values.gain;
  return true;
}

}  // namespace rk::gaussians2d
