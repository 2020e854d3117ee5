// The maths of one MVP sample (Lombardi et al., 2021) and its gradients: the world-to-local transform,
// trilinear interpolation of a voxel grid, and the opacity fade.
//
// A point has the local coordinates y, from -1 to 1 inside the primitive. The warp field, if any, maps y to
// where the template is sampled. The sample's opacity is the density there × the step size × the fade.
#pragma once

#include "core/float4.h"
#include "mvp/op.h"

namespace rk::mvp {

constexpr int kCorners = 8;

// A primitive's world-to-local transform, y = s ⊙ Rᵀ (x - p). Row m holds s ⊙ R[m], and then p[m]. A pose's
// gradient has the same form.
struct alignas(16) Pose {
  float rows[3][4];
};

// A Pose loaded into registers. The last lane of a local vector is meaningless.
struct LocalTransform {
  Float4 x, y, z;

  RK_HD explicit LocalTransform(const Pose& pose)
      : x(load_float4(pose.rows[0])), y(load_float4(pose.rows[1])), z(load_float4(pose.rows[2])) {}

  RK_HD Float3 center() const { return {x[3], y[3], z[3]}; }
  RK_HD Float4 local_vector(const Float3& v) const { return x * v.x + y * v.y + z * v.z; }
  RK_HD Float4 local_point(const Float3& point) const { return local_vector(point - center()); }
  // The largest change of each local coordinate within `distance` along each world axis.
  RK_HD Float4 local_extent(Float4 distance) const {
    return vabs(x) * distance[0] + vabs(y) * distance[1] + vabs(z) * distance[2];
  }
  RK_HD Float3 local_vector_vjp(Float4 grad) const {
    return {sum_xyz(x * grad), sum_xyz(y * grad), sum_xyz(z * grad)};
  }
};

RK_HD bool is_inside(Float4 y) { return vmax(vmax(fabsf(y[0]), fabsf(y[1])), fabsf(y[2])) < 1.f; }

// The eight voxels around a point: the index of the first, and the point's offset from it, in voxels.
struct Cell {
  uint32_t voxel;
  Float4 offset;

  // A corner's trilinear weight: a tent on each axis, which outside the grid falls to zero within one voxel.
  RK_HD float weight(int corner) const {
    const Float4 distance =
        offset - Float4{float(corner & 1), float(corner >> 1 & 1), float(corner >> 2), 0.f};
    const Float4 tent = vmax(1.f - vabs(distance), Float4{});
    return tent[0] * tent[1] * tent[2];
  }
};

// Linear interpolation along each axis, for a point inside the grid.
struct LinearWeights {
  Float4 offset;

  RK_HD explicit LinearWeights(Float4 offset) : offset(offset) {}
  RK_HD Float4 derivative(int, Float4 low, Float4 high) const { return high - low; }
  RK_HD Float4 interpolate(int axis, Float4 low, Float4 high) const {
    return low + (high - low) * offset[axis];
  }
};

// Linear interpolation along each axis, for any point, with zero padding around the grid.
struct ZeroPaddedWeights {
  Float4 low_weight, high_weight, low_derivative, high_derivative;

  RK_HD explicit ZeroPaddedWeights(Float4 offset)
      : low_weight(tent(offset)),
        high_weight(tent(offset - 1.f)),
        low_derivative(tent_derivative(offset)),
        high_derivative(tent_derivative(offset - 1.f)) {}
  RK_HD Float4 derivative(int axis, Float4 low, Float4 high) const {
    return low * low_derivative[axis] + high * high_derivative[axis];
  }
  RK_HD Float4 interpolate(int axis, Float4 low, Float4 high) const {
    return low * low_weight[axis] + high * high_weight[axis];
  }

 private:
  RK_HD static Float4 tent(Float4 distance) { return vmax(1.f - vabs(distance), Float4{}); }
  RK_HD static Float4 tent_derivative(Float4 distance) {
    const Float4 one = broadcast4(1.f), minus_one = broadcast4(-1.f);
    return select_less(distance, Float4{}, select_less(distance, minus_one, Float4{}, one),
                       select_less(distance, one, minus_one, Float4{}));
  }
};

// An interpolated value, and its derivative with respect to the offset along each axis.
struct GridSample {
  Cell cell;
  Float4 value, d_dx, d_dy, d_dz;
};

// Trilinear sampling of the primitives' voxel grids, like grid_sample with align_corners: the first and the
// last voxel of an axis are at -1 and 1. An axis of one voxel is constant.
template <int Channels>
class GridSampler {
 public:
  // `first_primitive` is the one whose grid begins at `grid.first`.
  RK_HD GridSampler(const float* values, const GridShape& grid, int first_primitive)
      : values_(values),
        voxels_per_grid_(grid.depth * grid.height * grid.width),
        origin_(grid.first - first_primitive * voxels_per_grid_),
        strides_{grid.width > 1, (grid.height > 1) * grid.width, (grid.depth > 1) * grid.height * grid.width},
        cells_{grid.width - 1, grid.height - 1, grid.depth - 1} {
    for (int axis = 0; axis < 3; ++axis) {
      half_size_[axis] = cells_[axis] / 2.f, last_cell_[axis] = vmax(cells_[axis] - 1, 0);
    }
  }

  RK_HD uint32_t corner(int k) const {
    return (k & 1) * strides_[0] + (k >> 1 & 1) * strides_[1] + (k >> 2) * strides_[2];
  }

  template <class Weights>
  RK_HD GridSample sample(int primitive, Float4 position) const {
    const Cell cell = locate(primitive, position);
    const Weights w(cell.offset);
    Float4 along_x[4], derivatives[4];
    for (int k = 0; k < 4; ++k) {
      const Float4 low = read(cell.voxel + corner(2 * k)), high = read(cell.voxel + corner(2 * k + 1));
      along_x[k] = w.interpolate(0, low, high), derivatives[k] = w.derivative(0, low, high);
    }
    const Float4 back = w.interpolate(1, along_x[0], along_x[1]),
                 front = w.interpolate(1, along_x[2], along_x[3]);
    return {
        cell, w.interpolate(2, back, front),
        w.interpolate(2, w.interpolate(1, derivatives[0], derivatives[1]),
                      w.interpolate(1, derivatives[2], derivatives[3])),
        w.interpolate(2, w.derivative(1, along_x[0], along_x[1]), w.derivative(1, along_x[2], along_x[3])),
        w.derivative(2, back, front)};
  }

  // Returns the gradient of the position.
  RK_HD Float4 sample_vjp(const GridSample& sampled, Float4 grad) const {
    const auto contract = [&](Float4 derivative) {
      return Channels == 4 ? sum_xyzw(derivative * grad) : sum_xyz(derivative * grad);
    };
    return Float4{contract(sampled.d_dx), contract(sampled.d_dy), contract(sampled.d_dz), 0.f} * half_size();
  }

 private:
  RK_HD Float4 half_size() const {
    return Float4{half_size_[0], half_size_[1], half_size_[2], half_size_[3]};
  }

  // Finds the cell around a position. Any float is safe to pass.
  RK_HD Cell locate(int primitive, Float4 position) const {
    const Float4 index = position * half_size() + half_size(),
                 last = {last_cell_[0], last_cell_[1], last_cell_[2], last_cell_[3]};
    const Int4 cell = truncate_to_int4(clamp(index, Float4{}, last));
    const uint32_t in_grid = cell[0] + cell[1] * strides_[1] + cell[2] * strides_[2];
    return {origin_ + primitive * voxels_per_grid_ + in_grid, index - int4_to_float4(cell)};
  }

  RK_HD Float4 read(uint32_t voxel) const {
    const float* from = values_ + size_t(voxel) * Channels;
    return Channels == 4 ? load_float4(from) : Float4{from[0], from[1], from[2], 0.f};
  }

  const float* values_;
  uint32_t voxels_per_grid_, origin_;  // origin_ is where primitive 0's grid would begin, modulo 2^32
  int strides_[3], cells_[3];
  float half_size_[4] = {}, last_cell_[4] = {};
};

// The opacity fade exp(-a Σ |y|^b), and the derivative of its logarithm.
struct OpacityFade {
  float value;
  Float4 log_derivative;

  RK_HD OpacityFade(Float4 y, float a, float b) {
    const Float4 signed_power = b == 8.f ? seventh_power(y) : odd_power(y, b - 1.f);
    const Float4 exponent = broadcast4(sum_xyz(signed_power * y) * (-a / kLn2));
    value = vexp2(clamp(exponent, broadcast4(-kMaxExponent), broadcast4(kMaxExponent)))[0];
    log_derivative = signed_power * (-a * b);
  }

 private:
  static constexpr float kMaxExponent = 126.f, kTiny = 1e-30f;

  RK_HD static Float4 seventh_power(Float4 y) {
    const Float4 square = y * y;
    return square * square * (square * y);
  }

  // sign(y) |y|^exponent. Rounding may have put |y| over 1, which a steep exponent would magnify.
  RK_HD static Float4 odd_power(Float4 y, float exponent) {
    const Float4 log = vlog2(clamp(vabs(y), broadcast4(kTiny), broadcast4(1.f)));
    const Float4 power = vexp2(vmax(log * exponent, broadcast4(-kMaxExponent)));
    return select_less(y, Float4{}, power * -1.f, select_less(Float4{}, y, power, Float4{}));
  }
};

}  // namespace rk::mvp
