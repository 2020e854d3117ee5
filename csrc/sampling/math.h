// The pixel sampling kernels of sampling.h, written once for both devices.
#pragma once

#include "sampling/sampling.h"

namespace rk::sampling {

// The squared error to the power 11/8: samples favour the worst pixels a little more than in proportion.
RK_HD float error_to_density(float squared_error) {
  const float fourth_root = std::sqrt(std::sqrt(squared_error));
  return squared_error * fourth_root * std::sqrt(fourth_root);
}

template <class Backend>
void Kernels<Backend>::run(const ErrorDensity& task) const {
  RunnerFor<Backend>(device).for_each(task.pixels, [task] RK_LAMBDA(int pixel) {
    float squares = 0.f;
    for (int k = 0; k < task.channels; ++k) {
      const int64_t at = int64_t(k) * task.pixels + pixel;
      const float error = task.residual[at] / vmax(std::fabs(task.target[at]), task.highlight_level);
      squares += error * error;
    }
    task.density[pixel] = error_to_density(vmin(squares / float(task.channels), 1.f));
  });
}

// Masses are capped at about one sample per pixel, as many primitives on one pixel only overshoot together.
// Each round caps them at the last total over the number of samples, which lowers the total.
template <class Backend>
void Kernels<Backend>::run(const BuildPdf& task) const {
  const RunnerFor<Backend> runner(device);
  const float max_mass = float(std::ldexp(1.0, 61) / task.pixels);  // so that no sum overflows
  runner.sum(task.pixels, task.totals, [task, max_mass] RK_LAMBDA(int i) {
    return task.pdf[i] = int64_t(clamp(task.density[task.curve[i]], 0.f, 1.f) * max_mass) + 1;
  });
  const double inv_samples = 1.0 / vmin(task.num_samples, task.pixels);
  for (int round = 0; round < kCappingRounds; ++round) {
    runner.sum(task.pixels, task.totals + round + 1, [task, round, inv_samples] RK_LAMBDA(int i) {
      return task.pdf[i] = vmin(task.pdf[i], int64_t(double(task.totals[round]) * inv_samples) + 1);
    });
  }
}

template <class Backend>
void Kernels<Backend>::run(const InverseCdfSample& task) const {
  RunnerFor<Backend>(device).for_each(task.num_samples, [task] RK_LAMBDA(int k) {
    const double stratum_mass = double(task.cdf[task.pixels - 1]) / task.num_samples;
    const int index = upper_bound(task.cdf, task.pixels - 1, int64_t((k + task.offset) * stratum_mass));
    task.samples[k] = task.curve[index];
    task.sample_density[k] =
        float(double(task.cdf[index] - (index ? task.cdf[index - 1] : 0)) / stratum_mass);
  });
}

}  // namespace rk::sampling
