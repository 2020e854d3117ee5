// Making new Gaussians on picked pixels, and the order in which a fit stores them.
#pragma once

#include "core/runner.h"

namespace rk::gaussians2d {

struct BirthSettings {
  float overlap;  // a newborn's sigma over the local spacing of the newborns, within the next two
  float min_sigma, max_sigma;
  float gain;  // its colour over its pixel's value, where it has room
};

// Round Gaussians that together draw no more than `values` where they stand.
struct Births {
  const int* picked;
  const float* crowding;  // the newborns to a pixel, at each one
  const float* values;    // (channels, height, width)
  int count, channels, width, height;
  BirthSettings settings;
  float* gaussians;  // (count, 5 + channels), as in fit_math.h
};

// Sorted by these keys, neighbours in memory share the cache, and runs of one height let the CPU's branches
// predict.
struct StorageKeys {
  const float* gaussians;
  int count, columns;
  float cutoff;
  int* keys;
};

template <class Backend>
struct BirthKernels {
  Device device;

  void run(const Births& births) const;
  void run(const StorageKeys& keys) const;
};

}  // namespace rk::gaussians2d
