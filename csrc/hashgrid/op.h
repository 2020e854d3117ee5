// The multiresolution hash encoding of Instant-NGP (Müller et al., 2022), in StyleNeRF's conventions: its
// levels, inputs and entry points.
#pragma once

#include <span>

#include "core/half.h"

namespace rk::hashgrid {

// The remainder by a fixed divisor, without a division: the estimate of the quotient is at most one too low.
struct FastModulo {
  uint32_t divisor, reciprocal;

  static FastModulo from_divisor(uint32_t divisor) { return {divisor, ~0u / divisor}; }

  RK_HD uint32_t reduce(uint32_t value) const {
    const uint32_t rest = value - uint32_t(uint64_t(value) * reciprocal >> 32) * divisor;
    return vmin(rest, rest - divisor);
  }
};

// One level of the grid, and how it maps a vertex g to a row of the hash table. Each axis gives a term, g
// times the axis's multiplier, where g is first taken modulo `period` if the level is tiled. The terms are
// joined by XOR if it is hashed, or else added.
struct Level {
  float scale;  // a point x lies at x * scale + 0.5, in cells
  uint32_t first_row, multipliers[3];
  FastModulo rows, period;
  bool hashed, tiled;
};

// A level's geometry is computed on the host in float64, so that both devices pick the same rows. Its scale
// is base_resolution * per_level_scale^index - 1.
float level_scale(int index, double per_level_scale, double base_resolution);
double level_resolution(float scale);  // the vertices along each axis
Level make_level(int index, int first_row, int rows, int dimensions, double per_level_scale,
                 double base_resolution, bool tiled);

struct Inputs {
  int batch, points, dimensions, channels;
  const float* x;
  // A vector for each point, or null. With it, every kernel takes the weights' derivatives along that vector
  // in place of the weights, which gives the terms of the double backward pass.
  const float* directions;
  size_t table_stride;  // values from one table of the batch to the next: 0 if one is shared
  size_t table_values;  // of all the tables
  std::span<const Level> levels;
};

struct Tables {
  const void* values;
  StorageType type;
};

template <class Backend>
struct Kernels {
  Device device;

  void forward(const Inputs& in, Tables tables, float* features) const;
  void backward_points(const Inputs& in, Tables tables, const float* grad_features, float* grad_x) const;
  // `grad_tables` is zero on entry.
  void backward_tables(const Inputs& in, void* scratch, const float* grad_features, float* grad_tables) const;
};

}  // namespace rk::hashgrid
