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

// Doubles keep the major axis of a needle.
template <class Backend>
void InitKernels<Backend>::run(const PackTask& task) const {
  RunnerFor<Backend>(device).for_each(task.count, [task] RK_LAMBDA(int index) {
    constexpr double kDegree = 3.14159265358979323846 / 180;
    const int64_t i = index;
    float *row = task.gaussians + i * (kColor + task.channels), *color = task.colors + i * task.channels;
    float *mean = task.means + 2 * i, *scale = task.scales + 2 * i;
    Ellipse& e = *reinterpret_cast<Ellipse*>(row);
    if (task.unpack) {
      const Axes<double> axes = to_axes<double>(e);
      mean[0] = e.x + 0.5f, mean[1] = e.y + 0.5f;
      scale[0] = float(axes.major), scale[1] = float(axes.minor);
      task.angles[i] = float(axes.angle / kDegree);
      for (int k = 0; k < task.channels; ++k) color[k] = row[kColor + k] * task.channel_scales[k];
    } else {
      e = from_axes<double>(mean[0] - 0.5f, mean[1] - 0.5f, {scale[0], scale[1], task.angles[i] * kDegree});
      for (int k = 0; k < task.channels; ++k)
        row[kColor + k] = float(double(color[k]) / task.channel_scales[k]);
    }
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

template <class Backend>
void InitKernels<Backend>::run(const SubpixelTarget& task) const {
  const int pixels = task.width * task.height;
  RunnerFor<Backend>(device).for_each(pixels, [task, pixels] RK_LAMBDA(int i) {
    with_constant<1, kChannelGroup>(task.channels, [&](auto channels) {
      float values[channels.value];
      task.weights[i] = subpixel_sample<channels.value>(task.offset, task.settings, task.image, task.mask,
                                                        task.width, task.height, i, values);
      for (int k = 0; k < channels.value; ++k) task.values[int64_t(k) * pixels + i] = values[k];
    });
  });
}

}  // namespace rk::gaussians2d
