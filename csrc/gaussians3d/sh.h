// Colour that depends on the direction of sight, as real spherical harmonics up to degree 3.
#pragma once

#include "core/vec.h"

namespace rk::gaussians3d {

constexpr int kMaxHarmonics = 16;

// A Gaussian's row has (r, g, b) for each harmonic from `first` up to `end`, and perhaps unused ones.
struct Bands {
  int first, end, row_size;

  RK_HD int used() const { return 3 * (end - first); }
  RK_HD bool has(int harmonic) const { return harmonic >= first && harmonic < end; }
};

constexpr float kY0 = 0.28209479177f, kY1 = 0.48860251190f;
constexpr float kY2xy = 1.09254843059f, kY2zz = 0.31539156525f, kY2xx = 0.54627421530f;
constexpr float kY3xxx = 0.59004358993f, kY3xyz = 2.89061144264f, kY3xzz = 0.45704579946f;
constexpr float kY3zzz = 0.37317633259f, kY3xxz = 1.44530572132f;

// Calls visit(index, value, slope) for each harmonic at a unit vector. Slopes that go unused cost nothing.
template <class Visit>
RK_HD void each_harmonic(const Bands& bands, const Float3& unit, Visit visit) {
  const auto [x, y, z] = unit;
  if (bands.has(0)) visit(0, kY0, Float3{});
  if (!bands.has(1)) return;
  visit(1, -kY1 * y, Float3{0.f, -kY1, 0.f});
  visit(2, kY1 * z, Float3{0.f, 0.f, kY1});
  visit(3, -kY1 * x, Float3{-kY1, 0.f, 0.f});
  if (!bands.has(4)) return;
  const float xx = x * x, yy = y * y, zz = z * z, xy = x * y, yz = y * z, xz = x * z;
  visit(4, kY2xy * xy, Float3{y, x, 0.f} * kY2xy);
  visit(5, -kY2xy * yz, Float3{0.f, z, y} * -kY2xy);
  visit(6, kY2zz * (3 * zz - 1), Float3{0.f, 0.f, 6 * kY2zz * z});
  visit(7, -kY2xy * xz, Float3{z, 0.f, x} * -kY2xy);
  visit(8, kY2xx * (xx - yy), Float3{x, -y, 0.f} * (2 * kY2xx));
  if (!bands.has(9)) return;
  visit(9, -kY3xxx * y * (3 * xx - yy), Float3{2 * xy, xx - yy, 0.f} * (-3 * kY3xxx));
  visit(10, kY3xyz * xy * z, Float3{yz, xz, xy} * kY3xyz);
  visit(11, -kY3xzz * y * (5 * zz - 1), Float3{0.f, 5 * zz - 1, 10 * yz} * -kY3xzz);
  visit(12, kY3zzz * z * (5 * zz - 3), Float3{0.f, 0.f, kY3zzz * (15 * zz - 3)});
  visit(13, -kY3xzz * x * (5 * zz - 1), Float3{5 * zz - 1, 0.f, 10 * xz} * -kY3xzz);
  visit(14, kY3xxz * z * (xx - yy), Float3{2 * xz, -2 * yz, xx - yy} * kY3xxz);
  visit(15, -kY3xxx * x * (xx - 3 * yy), Float3{xx - yy, -2 * xy, 0.f} * (-3 * kY3xxx));
}

// A Gaussian's colour along one line of sight: max(0, base + the sum of its harmonics).
class Shading {
 public:
  RK_HD Shading(const Bands& bands, const float* row, const Float3& base, const Float3& sight)
      : bands_(bands),
        row_(row),
        nearness_(1.f / sqrtf(vmax(dot(sight, sight), 1e-36f))),
        unit_(sight * nearness_),
        sum_(base) {
    each_harmonic(bands_, unit_,
                  [&](int k, float value, const Float3&) { sum_ += load3(row_ + place(k)) * value; });
  }

  RK_HD bool finite() const { return is_finite(sum_.x + sum_.y + sum_.z); }
  RK_HD Float3 color() const { return {vmax(sum_.x, 0.f), vmax(sum_.y, 0.f), vmax(sum_.z, 0.f)}; }

  // The base's gradient, given the colour's. Exactly zero passes it, so that pure red can become green.
  RK_HD Float3 base_vjp(const Float3& grad) const {
    return {sum_.x >= 0.f ? grad.x : 0.f, sum_.y >= 0.f ? grad.y : 0.f, sum_.z >= 0.f ? grad.z : 0.f};
  }

  // Returns the gradient of the line of sight, and writes the row's, which may take the row's place.
  RK_HD Float3 vjp(const Float3& grad_base, float* grad_row) const {
    Float3 grad_unit = {};
    each_harmonic(bands_, unit_, [&](int k, float value, const Float3& slope) {
      grad_unit += slope * dot(load3(row_ + place(k)), grad_base);
      store3(grad_row + place(k), grad_base * value);
    });
    return (grad_unit - unit_ * dot(grad_unit, unit_)) * nearness_;
  }

 private:
  RK_HD int place(int harmonic) const { return 3 * (harmonic - bands_.first); }

  Bands bands_;
  const float* row_;
  float nearness_;
  Float3 unit_, sum_;
};

}  // namespace rk::gaussians3d
