// The arguments of the hash grid (Müller et al., 2022), in StyleNeRF's conventions.
#pragma once

#include <span>

#include "core/common.h"

namespace rk::hashgrid {

// A remainder without a division: the estimate of the quotient is at most one too low.
struct Modulus {
  uint32_t divisor, reciprocal;

  static Modulus of(uint32_t divisor) { return {divisor, ~0u / divisor}; }

  RK_HD uint32_t reduce(uint32_t value) const {
    const uint32_t rest = value - uint32_t(uint64_t(value) * reciprocal >> 32) * divisor;
    return vmin(rest, rest - divisor);
  }
};

// How a level finds the row of a vertex g. Each axis gives a term, g times the axis's factor, where g is
// first taken modulo `period` if the level is tiled. The terms are joined by XOR if it is hashed, or else
// added.
struct Level {
  float scale;
  uint32_t first_row, factors[3];
  Modulus rows, period;
  bool hashed, tiled;
};

// These are worked out on the host in float64, so that both devices pick the same rows.
float scale_of(int index, double growth, double base_resolution);
double vertices_of(float scale);  // along each axis
Level level_of(int index, int first_row, int rows, int dimensions, double growth, double base_resolution,
               bool tiled);

struct Inputs {
  int batch, points, dimensions, channels;
  const float *x, *tables;
  size_t table_stride;  // floats from one table of the batch to the next: 0 if one serves all
  size_t table_values;  // of all the tables
  std::span<const Level> levels;
};

// Either result may be null.
struct Gradients {
  const float* features;
  float* x;
  float* tables;  // zero on entry
};

template <class Backend>
struct Kernels {
  Device device;

  void forward(const Inputs& in, float* features) const;
  void backward(const Inputs& in, void* scratch, const Gradients& grad) const;
};

}  // namespace rk::hashgrid
