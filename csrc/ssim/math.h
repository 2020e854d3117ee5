// SSIM (Wang et al., 2004) of one window, and its gradient, on any number type of core/real.h.
//
// With the window's means m and n, d = m - n, and the variances of a, b and a - b, it is the luminance term L
// times the contrast-structure term S:
//   L = 1 - d² / (m² + n² + C₁)   and   S = 1 - var(a - b) / (var a + var b + C₂).
// That is the usual formula, in a form that loses no precision when the images are alike.
#pragma once

#include "core/real.h"

namespace rk::ssim {

constexpr int kTaps = 11, kHalo = kTaps - 1;
constexpr float kSigma = 1.5f, kC1 = 0.01f * 0.01f, kC2 = 0.03f * 0.03f;

// The separable Gaussian window along one axis. At position x it covers x to x + kHalo, and lies wholly
// inside the image (a valid convolution).
struct Window1D {
  float taps[kTaps];
  int positions;  // the number of valid ones

  // The window for an axis of this length. If the axis is shorter than kTaps, it is truncated and ends in
  // zeros.
  static Window1D for_length(int length) {
    const int used = vmin(kTaps, (length - 1) / 2 * 2 + 1);
    Window1D window = {.positions = length - used + 1};
    double gaussian[kTaps], total = 0;
    for (int k = 0; k < used; ++k)
      total += gaussian[k] = std::exp(-.5 * std::pow((k - used / 2) / kSigma, 2));
    for (int k = 0; k < used; ++k) window.taps[k] = float(gaussian[k] / total);
    return window;
  }
};

// The moments that a window averages: a, b, a² + b² and (a - b)². Taken about mid grey, the variances suffer
// less cancellation.
constexpr float kMidGray = .5f;
enum Moment { kA, kB, kSquares, kError, kMoments };

template <class T>
RK_HD void pixel_moments(T a, T b, T* moments) {
  moments[kA] = a - kMidGray, moments[kB] = b - kMidGray, moments[kError] = (a - b) * (a - b);
  moments[kSquares] = moments[kA] * moments[kA] + moments[kB] * moments[kB];
}

// The gradients of a window's 1 - SSIM with respect to the moments that depend on a.
enum MomentGrad { kGradA, kGradSquares, kGradError, kMomentGrads };

// Returns 1 - SSIM, and writes its `grad_moments`.
template <class T>
RK_HD T dissimilarity(const T* moments, T* grad_moments) {
  const T a = moments[kA], b = moments[kB], m = a + kMidGray, n = b + kMidGray, d = a - b;
  const T inv_l_denominator = 1.f / (m * m + n * n + kC1);
  const T inv_s_denominator = 1.f / (vmax(moments[kSquares] - (a * a + b * b), T{}) + kC2);
  const T l_gap = d * d * inv_l_denominator, s_gap = (moments[kError] - d * d) * inv_s_denominator;
  const T via_l = (1.f - s_gap) * inv_l_denominator, via_s = (1.f - l_gap) * inv_s_denominator;
  grad_moments[kGradA] = 2.f * (via_l * (d - m * l_gap) - via_s * (d - a * s_gap));
  grad_moments[kGradSquares] = -via_s * s_gap, grad_moments[kGradError] = via_s;
  return l_gap + s_gap - l_gap * s_gap;
}

// The gradient of one value of a, from the `grad_moments` of the windows over it, weighted by their taps.
RK_HD float pixel_moments_vjp(float a, float b, const float* grad_moments) {
  return grad_moments[kGradA] +
         2.f * ((a - kMidGray) * grad_moments[kGradSquares] + (a - b) * grad_moments[kGradError]);
}

}  // namespace rk::ssim
