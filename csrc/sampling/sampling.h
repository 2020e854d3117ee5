// Choosing pixels evenly from a density, for a fit to put new items on.
//
// Picks are equal steps of mass apart along a space-filling curve, so they have none of the clumps of random
// draws. Masses are integers, whose sums depend on neither the device's timing nor the thread count.
#pragma once

#include "core/runner.h"

namespace rk::sampling {

constexpr int kLevellingRounds = 4;

// Room for `Weighing::totals`.
constexpr int kTotals = kLevellingRounds + 1;

// The density of an image's error, from 0 to 1.
struct ErrorMap {
  const float *residual, *target;  // (channels, pixels), in units of the target's peak
  int channels, pixels;
  float level;  // errors under highlights brighter than this count less, or those would draw every pick
  float* density;
};

// The mass of each pixel along the curve.
struct Weighing {
  const float* density;  // from 0 to 1
  const int* curve;      // the pixels, in order
  int pixels, picks;
  int64_t *masses, *totals;
};

struct Picking {
  const int64_t* running;  // the running sum of the masses
  const int* curve;
  int pixels, picks;
  double phase;  // from 0 to 1: shifts every pick along the curve
  int* picked;
  float* crowding;  // the picks to a pixel, at each one
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const ErrorMap& map) const;
  void run(const Weighing& weighing) const;
  void run(const Picking& picking) const;
};

}  // namespace rk::sampling
