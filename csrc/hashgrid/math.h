// A point's cell on one level: the rows of its corners, their weights, and the weights' derivatives.
// Bit d of a corner's number says whether it is the upper one along axis d.
#pragma once

#include "hashgrid/op.h"

namespace rk::hashgrid {

template <int D>
class Cell {
 public:
  static constexpr int kCorners = 1 << D;

  // Below the grid the first cell is extrapolated. A point that is not finite, or so far out that its cell
  // cannot be counted, is not `usable`: it has rows like any other, and is left out.
  RK_HD Cell(const Level& level, const float* x) {
    constexpr float kFurthest = 2e9f;
    for (int d = 0; d < D; ++d) {
      const float place = x[d] * level.scale + 0.5f;
      const int cell = int(clamp(place, 0.f, kFurthest));
      usable &= fabsf(place) < kFurthest;
      offsets_[d] = place - float(cell);
      for (int side = 0; side < 2; ++side) {
        terms_[d][side] = (level.tiled ? level.period.reduce(cell + side) : cell + side) * level.factors[d];
      }
    }
  }

  RK_HD uint32_t row(const Level& level, int corner) const {
    uint32_t sum = 0, mix = 0;
    for (int d = 0; d < D; ++d) {
      const uint32_t term = corner >> d & 1 ? terms_[d][1] : terms_[d][0];
      sum += term, mix ^= term;
    }
    return level.first_row + level.rows.reduce(level.hashed ? mix : sum);
  }

  RK_HD float weight(int corner) const {
    float product = 1.f;
    for (int d = 0; d < D; ++d) product *= share(d, corner);
    return product;
  }

  // The derivative of the weight by x[axis].
  RK_HD float slope(const Level& level, int corner, int axis) const {
    float product = corner >> axis & 1 ? level.scale : -level.scale;
    for (int d = 0; d < D; ++d) product *= d == axis ? 1.f : share(d, corner);
    return product;
  }

  bool usable = true;

 private:
  RK_HD float share(int d, int corner) const { return corner >> d & 1 ? offsets_[d] : 1.f - offsets_[d]; }

  float offsets_[D];
  uint32_t terms_[D][2];
};

// The channels of a row are moved `Width` at a time.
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

// Adds one level's share of a point's gradient. `table` and `grad` are in packs, `packs` to a row.
template <int D, int Width>
RK_HD void add_point_gradient(const Level& level, const float* x, const Pack<Width>* table, int packs,
                              const Pack<Width>* grad, float* grad_x) {
  const Cell<D> cell(level, x);
  if (!cell.usable) return;
  for (int k = 0; k < packs; ++k) {
    for (int corner = 0; corner < cell.kCorners; ++corner) {
      const float worth = table[size_t(cell.row(level, corner)) * packs + k].dot(grad[k]);
      for (int d = 0; d < D; ++d) grad_x[d] += worth * cell.slope(level, corner, d);
    }
  }
}

// Calls body(dimensions, width) with compile-time constants. The width is the greatest that divides the
// channels and suits the address of every array.
template <class Body, class... Pointers>
void with_shape(const Inputs& in, Body body, Pointers... arrays) {
  const size_t bytes = (reinterpret_cast<uintptr_t>(arrays) | ... | (in.channels * sizeof(float)));
  const auto with_width = [&](auto dimensions) {
    if (bytes % sizeof(Pack<4>) == 0) return body(dimensions, std::integral_constant<int, 4>{});
    if (bytes % sizeof(Pack<2>) == 0) return body(dimensions, std::integral_constant<int, 2>{});
    body(dimensions, std::integral_constant<int, 1>{});
  };
  with_constant<2, 3>(in.dimensions, with_width);
}

}  // namespace rk::hashgrid
