// The random walk of MCMC splatting (Kheradmand et al., 2024): Gaussians that are nearly clear wander along
// their own axes, until they come upon a place where they are wanted.
#pragma once

#include "core/vec.h"

namespace rk::gaussians3d {

struct McmcNoise {
  float* means;
  const float *quats, *scales, *opacities;
  int count;
  const float* skip;  // unless this is zero, nothing moves
  uint64_t seed;
  float strength;  // a clear Gaussian's step has about this times its covariance, times a unit normal

  RK_HD void operator()(size_t row) const {
    // The step falls off as a logistic curve of the opacity, and past kStill it is under a millionth.
    constexpr float kFaint = 0.005f, kSharpness = 100.f, kStill = 0.15f;
    if (!(opacities[row] < kStill) || *skip != 0.f) return;
    const Quaternion<float> turn = {quats[4 * row], load3(quats + 4 * row + 1)};
    const Float3 sigmas = load3(scales + 3 * row);
    const float share = strength / (1.f + expf(kSharpness * (opacities[row] - kFaint)));
    const Float3 step = turn.rotate(noise(row) * sigmas * sigmas * share);
    if (is_finite(dot(step, step))) store3(means + 3 * row, load3(means + 3 * row) + step);
  }

 private:
  // Three even draws of variance 1, from the 21-bit parts of SplitMix64's hash. Many steps add up to a
  // normal.
  RK_HD Float3 noise(size_t row) const {
    uint64_t bits = seed + (row + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9, bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    bits ^= bits >> 31;
    constexpr int kPart = 1 << 21;
    constexpr float kRootTwelve = 3.46410161514f;
    const auto draw = [&](int shift) {
      return ((int(bits >> shift & (kPart - 1)) + .5f) / kPart - .5f) * kRootTwelve;
    };
    return {draw(0), draw(21), draw(42)};
  }
};

template <class Backend>
struct NoiseKernel {
  Device device;

  void run(const McmcNoise& jostle) const;
};

}  // namespace rk::gaussians3d
