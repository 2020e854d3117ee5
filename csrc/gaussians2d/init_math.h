// The steps of init.h, written once for both devices.
#pragma once

#include "gaussians2d/init.h"
#include "gaussians2d/math.h"

namespace rk::gaussians2d {

// Parts twins on one pixel by up to 0.2 pixels, along the R2 low-discrepancy sequence.
RK_HD float jitter(int k, int axis) {
  const unsigned step = axis ? 0x91E10DA5u : 0xC13FA9A9u;  // in units of 2^-32
  return float(int(unsigned(k) * step)) * (0.4f / 4294967296.f);
}

template <class Backend>
void BirthKernels<Backend>::run(const Births& b) const {
  RunnerFor<Backend>(device).for_each(b.count, [b] RK_LAMBDA(int k) {
    const BirthSettings& s = b.settings;
    const float sigma = clamp(s.overlap / std::sqrt(b.crowding[k]), s.min_sigma, s.max_sigma);
    const float cover = 2.f * kPi * sigma * sigma * b.crowding[k];  // the summed weight of such a crowd
    const float share = s.gain / vmax(cover * std::fabs(s.gain), 1.f);
    const int pixel = b.picked[k];
    const float x = float(pixel % b.width) + jitter(k, 0), y = float(pixel / b.width) + jitter(k, 1);
    float* row = b.gaussians + int64_t(k) * (kColor + b.channels);
    *reinterpret_cast<Ellipse*>(row) = {x, y, 1.f / sigma, 0.f, 1.f / sigma};
    for (int c = 0; c < b.channels; ++c)
      row[kColor + c] = share * b.values[int64_t(c) * b.width * b.height + pixel];
  });
}

// `value` as a whole number of so many bits.
RK_HD int key_field(float value, int bits) { return int(clamp(value, 0.f, float((1 << bits) - 1))); }

template <class Backend>
void BirthKernels<Backend>::run(const StorageKeys& s) const {
  RunnerFor<Backend>(device).for_each(s.count, [s] RK_LAMBDA(int i) {
    constexpr float kPatchWidth = 256.f, kPatchHeight = 32.f;
    const Ellipse e = *reinterpret_cast<const Ellipse*>(s.gaussians + int64_t(i) * s.columns);
    const int patch = key_field(e.y / kPatchHeight, 15) << 8 | key_field(e.x / kPatchWidth, 8);
    s.keys[i] = patch << 8 | key_field(2.f * s.cutoff / e.c, 8);
  });
}

}  // namespace rk::gaussians2d
