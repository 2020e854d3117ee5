// SSIM (Wang et al., 2004) of one window, and its gradient, on any number type of core/real.h.
//
// With the window's means m and n, d = m - n, and the variances of a, b and a - b, it is L S for
//   L = 1 - d² / (m² + n² + C₁)   and   S = 1 - var(a - b) / (var a + var b + C₂).
// That is the usual formula, in a form that loses no digits when the images are alike.
#pragma once

#include "core/real.h"

namespace rk::ssim {

constexpr int kTaps = 11, kHalo = kTaps - 1;
constexpr float kSigma = 1.5f, kC1 = 0.01f * 0.01f, kC2 = 0.03f * 0.03f;

// The window along one axis. One that starts at x covers x to x + kHalo, and lies wholly inside the image.
struct Window {
  float taps[kTaps];
  int starts;

  // For an image shorter than the window, that is cut down and ends in zeros.
  static Window along(int length) {
    const int used = vmin(kTaps, (length - 1) / 2 * 2 + 1);
    Window window = {.starts = length - used + 1};
    double heights[kTaps], total = 0;
    for (int k = 0; k < used; ++k) total += heights[k] = std::exp(-.5 * std::pow((k - used / 2) / kSigma, 2));
    for (int k = 0; k < used; ++k) window.taps[k] = float(heights[k] / total);
    return window;
  }
};

// What a window averages: a, b, a² + b² and (a - b)². Taken from mid grey, the variances cancel less.
constexpr float kMiddle = .5f;
enum Moment { kA, kB, kSquares, kError, kMoments };

template <class T>
RK_HD void moments_of(T a, T b, T* moments) {
  moments[kA] = a - kMiddle, moments[kB] = b - kMiddle, moments[kError] = (a - b) * (a - b);
  moments[kSquares] = moments[kA] * moments[kA] + moments[kB] * moments[kB];
}

// The derivatives of a window's 1 - SSIM by the moments that depend on a.
enum Slope { kByA, kBySquares, kByError, kSlopes };

// Returns 1 - SSIM.
template <class T>
RK_HD T dissimilarity(const T* moments, T* slopes) {
  const T a = moments[kA], b = moments[kB], m = a + kMiddle, n = b + kMiddle, d = a - b;
  const T over_level = 1.f / (m * m + n * n + kC1);
  const T over_spread = 1.f / (vmax(moments[kSquares] - (a * a + b * b), T{}) + kC2);
  const T l_gap = d * d * over_level, s_gap = (moments[kError] - d * d) * over_spread;
  const T by_l = (1.f - s_gap) * over_level, by_s = (1.f - l_gap) * over_spread;
  slopes[kByA] = 2.f * (by_l * (d - m * l_gap) - by_s * (d - a * s_gap));
  slopes[kBySquares] = -by_s * s_gap, slopes[kByError] = by_s;
  return l_gap + s_gap - l_gap * s_gap;
}

// The gradient of one value of a, given the slopes of the windows over it, summed under their taps.
RK_HD float gradient_of(float a, float b, const float* slopes) {
  return slopes[kByA] + 2.f * ((a - kMiddle) * slopes[kBySquares] + (a - b) * slopes[kByError]);
}

}  // namespace rk::ssim
