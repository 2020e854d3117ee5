// The steps of sampling.h, written once for both devices.
#pragma once

#include "sampling/sampling.h"

namespace rk::sampling {

// A squared error to the power 11/8: picks favour the worst places a little more than in proportion.
RK_HD float urgency(float squared_error) {
  const float fourth_root = std::sqrt(std::sqrt(squared_error));
  return squared_error * fourth_root * std::sqrt(fourth_root);
}

template <class Backend>
void Kernels<Backend>::run(const ErrorMap& map) const {
  RunnerFor<Backend>(device).for_each(map.pixels, [map] RK_LAMBDA(int pixel) {
    float squares = 0.f;
    for (int k = 0; k < map.channels; ++k) {
      const int64_t at = int64_t(k) * map.pixels + pixel;
      const float error = map.residual[at] / vmax(std::fabs(map.target[at]), map.level);
      squares += error * error;
    }
    map.density[pixel] = urgency(vmin(squares / float(map.channels), 1.f));
  });
}

// Masses are levelled off at about one pick a pixel, as a crowd on one spot only overshoots together. Each
// round caps them at the last total's share, which lowers the total.
template <class Backend>
void Kernels<Backend>::run(const Weighing& w) const {
  const RunnerFor<Backend> runner(device);
  const float full_mass = float(std::ldexp(1.0, 61) / w.pixels);  // so that no sum overflows
  runner.sum(w.pixels, w.totals, [w, full_mass] RK_LAMBDA(int i) {
    return w.masses[i] = int64_t(clamp(w.density[w.curve[i]], 0.f, 1.f) * full_mass) + 1;
  });
  const double share = 1.0 / vmin(w.picks, w.pixels);
  for (int round = 0; round < kLevellingRounds; ++round) {
    runner.sum(w.pixels, w.totals + round + 1, [w, round, share] RK_LAMBDA(int i) {
      return w.masses[i] = vmin(w.masses[i], int64_t(double(w.totals[round]) * share) + 1);
    });
  }
}

template <class Backend>
void Kernels<Backend>::run(const Picking& p) const {
  RunnerFor<Backend>(device).for_each(p.picks, [p] RK_LAMBDA(int k) {
    const double spacing = double(p.running[p.pixels - 1]) / p.picks;
    const int place = upper_bound(p.running, p.pixels - 1, int64_t((k + p.phase) * spacing));
    p.picked[k] = p.curve[place];
    p.crowding[k] = float(double(p.running[place] - (place ? p.running[place - 1] : 0)) / spacing);
  });
}

}  // namespace rk::sampling
