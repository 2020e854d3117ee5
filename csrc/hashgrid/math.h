// Bilinear and trilinear interpolation on one level of the hash grid: the table rows of a cell's corners,
// their weights, and the weights' derivatives. Bit d of a corner's number says whether it is the upper one
// along axis d.
#pragma once

#include "hashgrid/op.h"

namespace rk::hashgrid {

// If `Directional`, each weight below stands for its derivative along the point's direction.
template <int D, bool Directional>
class Cell {
 public:
  static constexpr int kCorners = 1 << D;

  // Finds the cell of the point x. Below the grid the first cell is extrapolated. A point that is not finite,
  // or so far out that its cell index overflows, is not `valid`: it has rows like any other, and is left out.
  RK_HD Cell(const Level& level, const float* x, const float* direction) {
    constexpr float kMaxCoordinate = 2e9f;
    for (int d = 0; d < D; ++d) {
      const float position = x[d] * level.scale + 0.5f;
      const int cell = int(clamp(position, 0.f, kMaxCoordinate));
      valid &= fabsf(position) < kMaxCoordinate;
      offsets_[d] = position - float(cell);
      slopes_[d] = Directional ? direction[d] * level.scale : 0.f;
      for (int side = 0; side < 2; ++side) {
        terms_[d][side] =
            (level.tiled ? level.period.reduce(cell + side) : cell + side) * level.multipliers[d];
      }
    }
  }

  // A corner's row in the table: the spatial hash or the dense index, modulo the level's size.
  RK_HD uint32_t row(const Level& level, int corner) const {
    uint32_t sum = 0, hash = 0;
    for (int d = 0; d < D; ++d) {
      const uint32_t term = corner >> d & 1 ? terms_[d][1] : terms_[d][0];
      sum += term, hash ^= term;
    }
    return level.first_row + level.rows.reduce(level.hashed ? hash : sum);
  }

  RK_HD float weight(int corner) const { return product(1.f, corner, -1); }

  // The derivative of the weight with respect to x[axis].
  RK_HD float weight_derivative(const Level& level, int corner, int axis) const {
    return product(corner >> axis & 1 ? level.scale : -level.scale, corner, axis);
  }

  // Adds a corner's term to the point's gradient, given the gradient of its weight.
  RK_HD void add_point_gradient(const Level& level, int corner, float grad_weight, float* grad_x) const {
    for (int d = 0; d < D; ++d) grad_x[d] += grad_weight * weight_derivative(level, corner, d);
  }

  bool valid = true;

 private:
  // A constant times the corner's linear weight on each axis but one, or its derivative by the product rule.
  RK_HD float product(float value, int corner, int skipped_axis) const {
    float derivative = 0.f;
    for (int d = 0; d < D; ++d) {
      if (d == skipped_axis) continue;
      const bool upper = corner >> d & 1;
      const float factor = upper ? offsets_[d] : 1.f - offsets_[d];
      derivative = derivative * factor + value * (upper ? slopes_[d] : -slopes_[d]);
      value *= factor;
    }
    return Directional ? derivative : value;
  }

  float offsets_[D];
  float slopes_[D];  // the offsets' derivatives along the direction
  uint32_t terms_[D][2];
};

// `Width` channels of a row, which are loaded and stored together.
template <int Width, class Value = float>
struct alignas(Width * sizeof(Value)) Pack {
  Value values[Width];

  RK_HD Pack<Width> to_float() const {
    Pack<Width> result;
    for (int k = 0; k < Width; ++k) result.values[k] = values[k];
    return result;
  }
  RK_HD void add(const Pack& other, float weight) {
    for (int k = 0; k < Width; ++k) values[k] += weight * other.values[k];
  }
  RK_HD float dot(const Pack& other) const {
    float sum = 0.f;
    for (int k = 0; k < Width; ++k) sum += values[k] * other.values[k];
    return sum;
  }
};

template <int Width, class Value>
RK_HD const Pack<Width, Value>* as_packs(const Value* values) {
  return reinterpret_cast<const Pack<Width, Value>*>(values);
}

// Calls body(dimensions, width) with compile-time constants. The width is the largest that divides the
// channels and suits the alignment of the tables and the features.
template <class Body>
void with_dims_and_width(const Inputs& in, Tables tables, const float* features, Body body) {
  const size_t values = reinterpret_cast<uintptr_t>(tables.values) / storage_size(tables.type) |
                        reinterpret_cast<uintptr_t>(features) / sizeof(float) | in.channels;
  const auto with_width = [&](auto dimensions) {
    if (values % 4 == 0) return body(dimensions, std::integral_constant<int, 4>{});
    if (values % 2 == 0) return body(dimensions, std::integral_constant<int, 2>{});
    body(dimensions, std::integral_constant<int, 1>{});
  };
  with_constant<2, 3>(in.dimensions, with_width);
}

}  // namespace rk::hashgrid
