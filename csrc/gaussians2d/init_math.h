// The kernels of init.h, written once for both devices.
#pragma once

#include "gaussians2d/init.h"
#include "gaussians2d/math.h"

namespace rk::gaussians2d {

// An offset of up to 0.2 pixels that separates Gaussians on one pixel, from the R2 low-discrepancy sequence.
RK_HD float jitter(int k, int axis) {
  const unsigned step = axis ? 0x91E10DA5u : 0xC13FA9A9u;  // in units of 2^-32
  return float(int(unsigned(k) * step)) * (0.4f / 4294967296.f);
}

template <class Backend>
void InitKernels<Backend>::run(const SpawnTask& task) const {
  RunnerFor<Backend>(device).for_each(task.count, [task] RK_LAMBDA(int k) {
    const InitConfig& s = task.config;
    const float sigma = clamp(s.overlap / std::sqrt(task.sample_density[k]), s.min_sigma, s.max_sigma);
    const float total_weight = 2.f * kPi * sigma * sigma * task.sample_density[k];  // of all that overlap
    const float color_scale = s.color_gain / vmax(total_weight * std::fabs(s.color_gain), 1.f);
    const int pixel = task.pixels[k];
    const float x = float(pixel % task.width) + jitter(k, 0), y = float(pixel / task.width) + jitter(k, 1);
    float* row = task.gaussians + int64_t(k) * (kColor + task.channels);
    *reinterpret_cast<Ellipse*>(row) = {x, y, 1.f / sigma, 0.f, 1.f / sigma};
    for (int c = 0; c < task.channels; ++c)
      row[kColor + c] = color_scale * task.values[int64_t(c) * task.width * task.height + pixel];
  });
}

// `value`, clamped and truncated to an unsigned integer of `bits` bits.
RK_HD int quantize(float value, int bits) { return int(clamp(value, 0.f, float((1 << bits) - 1))); }

template <class Backend>
void InitKernels<Backend>::run(const StorageKeys& s) const {
  RunnerFor<Backend>(device).for_each(s.count, [s] RK_LAMBDA(int i) {
    constexpr float kBinWidth = 256.f, kBinHeight = 32.f;
    const Ellipse e = *reinterpret_cast<const Ellipse*>(s.gaussians + int64_t(i) * s.columns);
    const int bin = quantize(e.y / kBinHeight, 15) << 8 | quantize(e.x / kBinWidth, 8);
    s.keys[i] = bin << 8 | quantize(2.f * s.cutoff / e.c, 8);
  });
}

}  // namespace rk::gaussians2d
