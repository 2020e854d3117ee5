// View-dependent colour from real spherical harmonics (SH) up to degree 4, forward and backward
// (gsplat: spherical_harmonics).
#pragma once

#include "core/vec.h"

namespace rk::gaussians3d {

// Projection evaluates up to degree 3 itself. Degree 4 goes through standalone.h.
constexpr int kMaxShCoeffs = 16, kMaxShOpCoeffs = 25;

// The layout of a Gaussian's row of `row_size` floats: (r, g, b) for each coefficient from `first` up to
// `end`, and perhaps unused ones after those.
struct ShLayout {
  int first, end, row_size;

  RK_HD int used() const { return 3 * (end - first); }
  RK_HD bool has(int coeff) const { return coeff >= first && coeff < end; }
};

constexpr float kY0 = 0.28209479177f, kY1 = 0.48860251190f;
constexpr float kY2xy = 1.09254843059f, kY2zz = 0.31539156525f, kY2xx = 0.54627421530f;
constexpr float kY3xxx = 0.59004358993f, kY3xyz = 2.89061144264f, kY3xzz = 0.45704579946f;
constexpr float kY3zzz = 0.37317633259f, kY3xxz = 1.44530572132f;
constexpr float kY4xxxy = 2.50334294180f, kY4xxxz = 1.77013076978f, kY4xyzz = 0.94617469576f;
constexpr float kY4xzzz = 0.66904654356f, kY4zzzz = 0.10578554692f, kY4xxzz = 0.47308734788f;
constexpr float kY4xxxx = 0.62583573545f;

// Calls visit(index, value, gradient) for each SH basis function at a unit vector. Unused gradients cost
// nothing.
template <int MaxCoeffs = kMaxShCoeffs, class Visit>
RK_HD void for_each_sh_basis(const ShLayout& sh_layout, const Float3& unit, Visit visit) {
  const auto [x, y, z] = unit;
  if (sh_layout.has(0)) visit(0, kY0, Float3{});
  if (!sh_layout.has(1)) return;
  visit(1, -kY1 * y, Float3{0.f, -kY1, 0.f});
  visit(2, kY1 * z, Float3{0.f, 0.f, kY1});
  visit(3, -kY1 * x, Float3{-kY1, 0.f, 0.f});
  if (!sh_layout.has(4)) return;
  const float xx = x * x, yy = y * y, zz = z * z, xy = x * y, yz = y * z, xz = x * z;
  visit(4, kY2xy * xy, Float3{y, x, 0.f} * kY2xy);
  visit(5, -kY2xy * yz, Float3{0.f, z, y} * -kY2xy);
  visit(6, kY2zz * (3 * zz - 1), Float3{0.f, 0.f, 6 * kY2zz * z});
  visit(7, -kY2xy * xz, Float3{z, 0.f, x} * -kY2xy);
  visit(8, kY2xx * (xx - yy), Float3{x, -y, 0.f} * (2 * kY2xx));
  if (!sh_layout.has(9)) return;
  visit(9, -kY3xxx * y * (3 * xx - yy), Float3{2 * xy, xx - yy, 0.f} * (-3 * kY3xxx));
  visit(10, kY3xyz * xy * z, Float3{yz, xz, xy} * kY3xyz);
  visit(11, -kY3xzz * y * (5 * zz - 1), Float3{0.f, 5 * zz - 1, 10 * yz} * -kY3xzz);
  visit(12, kY3zzz * z * (5 * zz - 3), Float3{0.f, 0.f, kY3zzz * (15 * zz - 3)});
  visit(13, -kY3xzz * x * (5 * zz - 1), Float3{5 * zz - 1, 0.f, 10 * xz} * -kY3xzz);
  visit(14, kY3xxz * z * (xx - yy), Float3{2 * xz, -2 * yz, xx - yy} * kY3xxz);
  visit(15, -kY3xxx * x * (xx - 3 * yy), Float3{xx - yy, -2 * xy, 0.f} * (-3 * kY3xxx));
  if (MaxCoeffs <= 16 || !sh_layout.has(16)) return;
  // The real and imaginary parts of (x + iy)² and (x + iy)³, and the band's two polynomials in z.
  const float re2 = xx - yy, im2 = 2 * xy, re3 = x * (xx - 3 * yy), im3 = y * (3 * xx - yy);
  const float p2 = 7 * zz - 1, p1 = z * (7 * zz - 3), dp1 = 21 * zz - 3;
  visit(16, kY4xxxy * xy * re2, Float3{im3, re3, 0.f} * kY4xxxy);
  visit(17, -kY4xxxz * z * im3, Float3{3 * im2 * z, 3 * re2 * z, im3} * -kY4xxxz);
  visit(18, kY4xyzz * xy * p2, Float3{y * p2, x * p2, 14 * xy * z} * kY4xyzz);
  visit(19, -kY4xzzz * y * p1, Float3{0.f, p1, y * dp1} * -kY4xzzz);
  visit(20, kY4zzzz * (zz * (35 * zz - 30) + 3), Float3{0.f, 0.f, 20 * kY4zzzz * p1});
  visit(21, -kY4xzzz * x * p1, Float3{p1, 0.f, x * dp1} * -kY4xzzz);
  visit(22, kY4xxzz * re2 * p2, Float3{2 * x * p2, -2 * y * p2, 14 * re2 * z} * kY4xxzz);
  visit(23, -kY4xxxz * z * re3, Float3{3 * re2 * z, -3 * im2 * z, re3} * -kY4xxxz);
  visit(24, kY4xxxx * (re2 * re2 - im2 * im2), Float3{re3, -im3, 0.f} * (4 * kY4xxxx));
}

// A view direction of any length, normalised.
struct UnitDirection {
  float inv_length;
  Float3 unit;

  RK_HD explicit UnitDirection(const Float3& dir)
      : inv_length(1.f / sqrtf(vmax(dot(dir, dir), 1e-36f))), unit(dir * inv_length) {}

  RK_HD Float3 vjp(const Float3& grad_unit) const {
    return (grad_unit - unit * dot(grad_unit, unit)) * inv_length;
  }
};

// A Gaussian's colour in one view direction, which need not be a unit vector: max(0, base_color + its SH).
class ShColor {
 public:
  RK_HD ShColor(const ShLayout& sh_layout, const float* row, const Float3& base_color, const Float3& view_dir)
      : sh_layout_(sh_layout), row_(row), dir_(view_dir), sum_(base_color) {
    for_each_sh_basis(sh_layout_, dir_.unit,
                      [&](int k, float value, const Float3&) { sum_ += load3(row_ + offset(k)) * value; });
  }

  RK_HD bool finite() const { return is_finite(sum_.x + sum_.y + sum_.z); }
  RK_HD Float3 color() const { return {vmax(sum_.x, 0.f), vmax(sum_.y, 0.f), vmax(sum_.z, 0.f)}; }

  // The base colour's gradient, given the colour's. The clamp passes it at exactly zero, so that pure red can
  // become green.
  RK_HD Float3 base_color_vjp(const Float3& grad) const {
    return {sum_.x >= 0.f ? grad.x : 0.f, sum_.y >= 0.f ? grad.y : 0.f, sum_.z >= 0.f ? grad.z : 0.f};
  }

  // Returns the gradient of the view direction, and writes the row's. `grad_row` may alias the row.
  RK_HD Float3 vjp(const Float3& grad_base_color, float* grad_row) const {
    Float3 grad_unit = {};
    for_each_sh_basis(sh_layout_, dir_.unit, [&](int k, float value, const Float3& grad_basis) {
      grad_unit += grad_basis * dot(load3(row_ + offset(k)), grad_base_color);
      store3(grad_row + offset(k), grad_base_color * value);
    });
    return dir_.vjp(grad_unit);
  }

 private:
  RK_HD int offset(int coeff) const { return 3 * (coeff - sh_layout_.first); }

  ShLayout sh_layout_;
  const float* row_;
  UnitDirection dir_;
  Float3 sum_;
};

}  // namespace rk::gaussians3d
