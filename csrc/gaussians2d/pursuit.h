// Matching pursuit over a pyramid: finds where a new Gaussian, of any size, would remove the most error.
//
// An atom is an isotropic Gaussian on one pixel of one level. Its inner product with the residual is that
// level under a binomial filter.
#pragma once

#include "core/runner.h"

namespace rk::gaussians2d {

// Level 0 is the residual, and each further level averages 2x2 pixels of the one before.
struct Pyramid {
  static constexpr int kMaxLevels = 16;

  const float* residual;  // (channels, height, width)
  float* scratch;         // each atom's score, and then the further levels
  int channels, width, height, levels;

  RK_HD int columns(int level) const { return ((width - 1) >> level) + 1; }
  RK_HD int rows(int level) const { return ((height - 1) >> level) + 1; }
  RK_HD int first_atom(int level) const {
    int first = 0;
    for (int k = 0; k < level; ++k) first += columns(k) * rows(k);
    return first;
  }
  RK_HD int atoms() const { return first_atom(levels); }
  size_t scratch_size() const { return atoms() + size_t(channels) * (atoms() - first_atom(1)); }
};

// An atom's score is its squared inner product, times `level_gain` for each level. A local maximum's priority
// is its log score plus Gumbel noise, so the top k are a sample. Other atoms come after those, at random.
struct RankAtoms {
  Pyramid pyramid;
  float level_gain, temperature;
  uint32_t seed;
  float* priorities;  // (atoms)
};

// Spawns Gaussians that take away the residual. One that is no local maximum starts with no colour.
struct SpawnAtoms {
  Pyramid pyramid;
  const int64_t* atoms;
  int count;
  float sigma;       // in the pixels of the atom's level
  float color_gain;  // over the least-squares colour
  float* gaussians;  // (count, 5 + channels), as in fit_math.h
};

template <class Backend>
struct PursuitKernels {
  Device device;

  void run(const RankAtoms& task) const;
  void run(const SpawnAtoms& task) const;
};

}  // namespace rk::gaussians2d
