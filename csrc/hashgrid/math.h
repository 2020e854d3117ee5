// Bilinear and trilinear interpolation on one level of the hash grid: the table rows of a cell's corners,
// their weights, and the weights' derivatives. Bit d of a corner's number says whether it is the upper one
// along axis d.
#pragma once

#include "hashgrid/op.h"

namespace rk::hashgrid {

template <int D>
class Cell {
 public:
  static constexpr int kCorners = 1 << D;

  // Finds the cell of the point x. Below the grid the first cell is extrapolated. A point that is not finite,
  // or so far out that its cell index overflows, is not `valid`: it has rows like any other, and is left out.
  RK_HD Cell(const Level& level, const float* x) {
    constexpr float kMaxCoordinate = 2e9f;
    for (int d = 0; d < D; ++d) {
      const float position = x[d] * level.scale + 0.5f;
      const int cell = int(clamp(position, 0.f, kMaxCoordinate));
      valid &= fabsf(position) < kMaxCoordinate;
      offsets_[d] = position - float(cell);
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

  RK_HD float weight(int corner) const {
    float product = 1.f;
    for (int d = 0; d < D; ++d) product *= axis_weight(d, corner);
    return product;
  }

  // The derivative of the weight with respect to x[axis].
  RK_HD float weight_derivative(const Level& level, int corner, int axis) const {
    float product = corner >> axis & 1 ? level.scale : -level.scale;
    for (int d = 0; d < D; ++d) product *= d == axis ? 1.f : axis_weight(d, corner);
    return product;
  }

  bool valid = true;

 private:
  RK_HD float axis_weight(int d, int corner) const {
    return corner >> d & 1 ? offsets_[d] : 1.f - offsets_[d];
  }

  float offsets_[D];
  uint32_t terms_[D][2];
};

// `Width` channels of a row, which are loaded and stored together.
template <int Width>
struct alignas(Width * sizeof(float)) Pack {
  float values[Width];

  RK_HD void add(const Pack& other, float weight) {
    for (int k = 0; k < Width; ++k) values[k] += weight * other.values[k];
  }
  RK_HD float dot(const Pack& other) const {
    float sum = 0.f;
    for (int k = 0; k < Width; ++k) sum += values[k] * other.values[k];
    return sum;
  }
};

// Adds one level's term to a point's gradient. `table` and `grad` are in packs, `packs` to a row.
template <int D, int Width>
RK_HD void add_point_gradient(const Level& level, const float* x, const Pack<Width>* table, int packs,
                              const Pack<Width>* grad, float* grad_x) {
  const Cell<D> cell(level, x);
  if (!cell.valid) return;
  for (int k = 0; k < packs; ++k) {
    for (int corner = 0; corner < cell.kCorners; ++corner) {
      const float grad_weight = table[size_t(cell.row(level, corner)) * packs + k].dot(grad[k]);
      for (int d = 0; d < D; ++d) grad_x[d] += grad_weight * cell.weight_derivative(level, corner, d);
    }
  }
}

// Calls body(dimensions, width) with compile-time constants. The width is the largest that divides the
// channels and suits the alignment of every array.
template <class Body, class... Pointers>
void with_dims_and_width(const Inputs& in, Body body, Pointers... arrays) {
  const size_t bytes = (reinterpret_cast<uintptr_t>(arrays) | ... | (in.channels * sizeof(float)));
  const auto with_width = [&](auto dimensions) {
    if (bytes % sizeof(Pack<4>) == 0) return body(dimensions, std::integral_constant<int, 4>{});
    if (bytes % sizeof(Pack<2>) == 0) return body(dimensions, std::integral_constant<int, 2>{});
    body(dimensions, std::integral_constant<int, 1>{});
  };
  with_constant<2, 3>(in.dimensions, with_width);
}

}  // namespace rk::hashgrid
