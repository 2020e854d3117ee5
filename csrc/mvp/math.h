// The parts of one sample of one box (Lombardi et al., 2021), and their gradients.
//
// A point has the local coordinates y, from -1 to 1 inside the box. The warp, if any, says where to look in
// the template. The sample's opacity is the density there, times the step, times a fade of y.
#pragma once

#include "core/float4.h"
#include "mvp/op.h"

namespace rk::mvp {

constexpr int kCorners = 8;

// y = s ⊙ Rᵀ (x - p). Row m holds s ⊙ R[m], and then p[m]. A pose's gradient has the same form.
struct alignas(16) Pose {
  float rows[3][4];
};

// The last lane of a local vector means nothing.
struct Axes {
  Float4 x, y, z;

  RK_HD explicit Axes(const Pose& pose)
      : x(load_float4(pose.rows[0])), y(load_float4(pose.rows[1])), z(load_float4(pose.rows[2])) {}

  RK_HD Float3 center() const { return {x[3], y[3], z[3]}; }
  RK_HD Float4 local_vector(const Float3& v) const { return x * v.x + y * v.y + z * v.z; }
  RK_HD Float4 local_point(const Float3& point) const { return local_vector(point - center()); }
  // The most that a local coordinate changes within that distance along each of the world's axes.
  RK_HD Float4 local_reach(Float4 distance) const {
    return vabs(x) * distance[0] + vabs(y) * distance[1] + vabs(z) * distance[2];
  }
  RK_HD Float3 local_vector_vjp(Float4 grad) const {
    return {sum_xyz(x * grad), sum_xyz(y * grad), sum_xyz(z * grad)};
  }
};

RK_HD bool is_inside(Float4 y) { return vmax(vmax(fabsf(y[0]), fabsf(y[1])), fabsf(y[2])) < 1.f; }

// The eight voxels around a place: the first of them, and how far past it the place is, in voxels.
struct Cell {
  uint32_t voxel;
  Float4 offset;

  // A tent on each axis, which outside the grid falls to zero within one voxel.
  RK_HD float weight(int corner) const {
    const Float4 to = offset - Float4{float(corner & 1), float(corner >> 1 & 1), float(corner >> 2), 0.f};
    const Float4 tent = vmax(1.f - vabs(to), Float4{});
    return tent[0] * tent[1] * tent[2];
  }
};

// Between two neighbours, for a place that is in the grid.
struct Linear {
  Float4 offset;

  RK_HD explicit Linear(Float4 offset) : offset(offset) {}
  RK_HD Float4 slope(int, Float4 low, Float4 high) const { return high - low; }
  RK_HD Float4 blend(int axis, Float4 low, Float4 high) const { return low + (high - low) * offset[axis]; }
};

// For any place, with zeros around the grid.
struct Padded {
  Float4 of_low, of_high, low_slope, high_slope;

  RK_HD explicit Padded(Float4 offset)
      : of_low(tent(offset)),
        of_high(tent(offset - 1.f)),
        low_slope(tent_slope(offset)),
        high_slope(tent_slope(offset - 1.f)) {}
  RK_HD Float4 slope(int axis, Float4 low, Float4 high) const {
    return low * low_slope[axis] + high * high_slope[axis];
  }
  RK_HD Float4 blend(int axis, Float4 low, Float4 high) const {
    return low * of_low[axis] + high * of_high[axis];
  }

 private:
  RK_HD static Float4 tent(Float4 to) { return vmax(1.f - vabs(to), Float4{}); }
  RK_HD static Float4 tent_slope(Float4 to) {
    const Float4 one = broadcast4(1.f), minus_one = broadcast4(-1.f);
    return select_less(to, Float4{}, select_less(to, minus_one, Float4{}, one),
                       select_less(to, one, minus_one, Float4{}));
  }
};

// A value, and its derivative by the offset along each axis.
struct Lookup {
  Cell cell;
  Float4 value, by_x, by_y, by_z;
};

// The first and the last voxel of an axis are at -1 and 1. An axis of one voxel is constant.
template <int Channels>
class Lattice {
 public:
  // `first_box` is the one whose grid begins at `grid.first`.
  RK_HD Lattice(const float* values, const GridShape& grid, int first_box)
      : values_(values),
        per_box_(grid.depth * grid.height * grid.width),
        origin_(grid.first - first_box * per_box_),
        strides_{grid.width > 1, (grid.height > 1) * grid.width, (grid.depth > 1) * grid.height * grid.width},
        cells_{grid.width - 1, grid.height - 1, grid.depth - 1} {
    for (int axis = 0; axis < 3; ++axis) {
      half_[axis] = cells_[axis] / 2.f, last_cell_[axis] = vmax(cells_[axis] - 1, 0);
    }
  }

  RK_HD uint32_t corner(int k) const {
    return (k & 1) * strides_[0] + (k >> 1 & 1) * strides_[1] + (k >> 2) * strides_[2];
  }

  template <class Weights>
  RK_HD Lookup at(int box, Float4 place) const {
    const Cell cell = locate(box, place);
    const Weights w(cell.offset);
    Float4 lines[4], slopes[4];
    for (int k = 0; k < 4; ++k) {
      const Float4 low = read(cell.voxel + corner(2 * k)), high = read(cell.voxel + corner(2 * k + 1));
      lines[k] = w.blend(0, low, high), slopes[k] = w.slope(0, low, high);
    }
    const Float4 back = w.blend(1, lines[0], lines[1]), front = w.blend(1, lines[2], lines[3]);
    return {cell, w.blend(2, back, front),
            w.blend(2, w.blend(1, slopes[0], slopes[1]), w.blend(1, slopes[2], slopes[3])),
            w.blend(2, w.slope(1, lines[0], lines[1]), w.slope(1, lines[2], lines[3])),
            w.slope(2, back, front)};
  }

  // The gradient of the place.
  RK_HD Float4 at_vjp(const Lookup& found, Float4 grad) const {
    const auto along = [&](Float4 slope) {
      return Channels == 4 ? sum_xyzw(slope * grad) : sum_xyz(slope * grad);
    };
    return Float4{along(found.by_x), along(found.by_y), along(found.by_z), 0.f} * half();
  }

 private:
  RK_HD Float4 half() const { return Float4{half_[0], half_[1], half_[2], half_[3]}; }

  // Any float is safe to pass.
  RK_HD Cell locate(int box, Float4 place) const {
    const Float4 index = place * half() + half(),
                 last = {last_cell_[0], last_cell_[1], last_cell_[2], last_cell_[3]};
    const Int4 cell = truncate_to_int4(clamp(index, Float4{}, last));
    const uint32_t within = cell[0] + cell[1] * strides_[1] + cell[2] * strides_[2];
    return {origin_ + box * per_box_ + within, index - int4_to_float4(cell)};
  }

  RK_HD Float4 read(uint32_t voxel) const {
    const float* from = values_ + size_t(voxel) * Channels;
    return Channels == 4 ? load_float4(from) : Float4{from[0], from[1], from[2], 0.f};
  }

  const float* values_;
  uint32_t per_box_, origin_;  // where the grid of box 0 would begin, modulo 2^32
  int strides_[3], cells_[3];
  float half_[4] = {}, last_cell_[4] = {};
};

// exp(-a Σ |y|^b), and the derivative of its logarithm.
struct Fade {
  float value;
  Float4 log_slope;

  RK_HD Fade(Float4 y, float a, float b) {
    const Float4 signed_power = b == 8.f ? seventh_power(y) : odd_power(y, b - 1.f);
    const Float4 exponent = broadcast4(sum_xyz(signed_power * y) * (-a / kLn2));
    value = vexp2(clamp(exponent, broadcast4(-kWidest), broadcast4(kWidest)))[0];
    log_slope = signed_power * (-a * b);
  }

 private:
  static constexpr float kWidest = 126.f, kTiny = 1e-30f;

  RK_HD static Float4 seventh_power(Float4 y) {
    const Float4 square = y * y;
    return square * square * (square * y);
  }

  // sign(y) |y|^exponent. Rounding may have put |y| over 1, which a steep exponent would magnify.
  RK_HD static Float4 odd_power(Float4 y, float exponent) {
    const Float4 log = vlog2(clamp(vabs(y), broadcast4(kTiny), broadcast4(1.f)));
    const Float4 power = vexp2(vmax(log * exponent, broadcast4(-kWidest)));
    return select_less(y, Float4{}, power * -1.f, select_less(Float4{}, y, power, Float4{}));
  }
};

}  // namespace rk::mvp
