// MCMC noise: the position noise of 3DGS-MCMC (Kheradmand et al., 2024; gsplat: the noise injection of
// MCMCStrategy). Nearly transparent Gaussians take a random walk along their own axes, until they reach a
// position where the loss needs them.
#pragma once

#include "core/vec.h"

namespace rk::gaussians3d {

// The body of the kernel: adds noise to one Gaussian's mean.
struct McmcNoise {
  float* means;
  const float *quats, *scales, *opacities;
  int count;
  const float* skip;  // unless this is zero, nothing moves
  uint64_t seed;
  float noise_scale;  // a transparent Gaussian's step is about this times its covariance times a unit normal

  RK_HD void operator()(size_t row) const {
    // The step falls off as a sigmoid of the opacity, and past kMaxNoisyOpacity it is under a millionth.
    constexpr float kMidpoint = 0.005f, kSharpness = 100.f, kMaxNoisyOpacity = 0.15f;
    if (!(opacities[row] < kMaxNoisyOpacity) || *skip != 0.f) return;
    const Quaternion<float> quat = {quats[4 * row], load3(quats + 4 * row + 1)};
    const Float3 sigmas = load3(scales + 3 * row);
    const float scale = noise_scale / (1.f + expf(kSharpness * (opacities[row] - kMidpoint)));
    const Float3 step = quat.rotate(sample_noise(row) * sigmas * sigmas * scale);
    if (is_finite(dot(step, step))) store3(means + 3 * row, load3(means + 3 * row) + step);
  }

 private:
  // Three uniform samples of variance 1, from 21-bit fields of SplitMix64's hash. The sum of many steps is
  // normal.
  RK_HD Float3 sample_noise(size_t row) const {
    uint64_t bits = seed + (row + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9, bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
    constexpr int kFieldRange = 1 << 21;
    constexpr float kSqrt12 = 3.46410161514f;
    const auto uniform = [&](int shift) {
      return ((int(bits >> shift & (kFieldRange - 1)) + .5f) / kFieldRange - .5f) * kSqrt12;
    };
    return {uniform(0), uniform(21), uniform(42)};
  }
};

template <class Backend>
struct NoiseKernel {
  Device device;

  void run(const McmcNoise& noise) const;
};

}  // namespace rk::gaussians3d
