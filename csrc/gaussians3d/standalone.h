// Two steps of projection as ops of their own, with their backward passes (gsplat: spherical_harmonics and
// quat_scale_to_covar_preci). Each is the body of an elementwise kernel.
#pragma once

#include "core/half.h"
#include "core/runner.h"
#include "gaussians3d/sh.h"

namespace rk::gaussians3d {

// SH of any channel count. Each of a scene's `count` rows of coefficients is evaluated in `views` directions.
struct ShInputs {
  const float* dirs;   // (scenes, views, count, 3)
  const void* coeffs;  // (scenes, count, stored, channels)
  const bool* masks;   // (scenes, views, count); may be null
  StorageType type;
  int scenes, views, count, stored, used, channels;

  RK_HD bool is_active(int sample) const { return !masks || masks[sample]; }
  RK_HD UnitDirection direction(int sample) const { return UnitDirection(load3(dirs + 3 * size_t(sample))); }
  RK_HD size_t offset(int row, int channel) const { return size_t(row) * stored * channels + channel; }

  template <class Visit>
  RK_HD void for_each_basis(const UnitDirection& dir, Visit visit) const {
    for_each_sh_basis<kMaxShOpCoeffs>({0, used}, dir.unit, visit);
  }

  // Calls visit(coefficient, value, gradient) for each basis function, for one channel of a sample.
  template <class Visit>
  RK_HD void for_each_term(int sample, int channel, const UnitDirection& dir, Visit visit) const {
    const size_t first = offset(sample / (views * count) * count + sample % count, channel);
    float terms[kMaxShOpCoeffs];
    with_storage(type, coeffs, [&](const auto* typed) {
      RK_UNROLL
      for (int k = 0; k < kMaxShOpCoeffs; ++k)
        terms[k] = k < used ? float(typed[first + size_t(k) * channels]) : 0.f;
    });
    for_each_basis(dir,
                   [&](int k, float value, const Float3& gradient) { visit(terms[k], value, gradient); });
  }
};

// An element for each channel of each sample.
struct ShForward {
  ShInputs in;
  float* values;

  int size() const { return in.scenes * in.views * in.count * in.channels; }

  RK_HD void operator()(int element) const {
    const int sample = element / in.channels;
    float sum = 0.f;
    if (in.is_active(sample)) {
      in.for_each_term(sample, element % in.channels, in.direction(sample),
                       [&](float coeff, float value, const Float3&) { sum += coeff * value; });
    }
    values[element] = sum;
  }
};

// An element for each channel of each row, which sums over the views in order. In this and the next, a value
// whose gradient is zero adds nothing, even if it is not finite.
struct ShCoeffsBackward {
  ShInputs in;
  const float* grad_values;
  float* grad_coeffs;

  int size() const { return in.scenes * in.count * in.channels; }

  RK_HD void operator()(int element) const {
    const int row = element / in.channels, channel = element % in.channels;
    float sums[kMaxShOpCoeffs] = {};
    for (int view = 0; view < in.views; ++view) {
      const int sample = (row / in.count * in.views + view) * in.count + row % in.count;
      const float grad = grad_values[sample * in.channels + channel];
      if (grad == 0.f || !in.is_active(sample)) continue;
      in.for_each_basis(in.direction(sample),
                        [&](int k, float value, const Float3&) { sums[k] += grad * value; });
    }
    float* to = grad_coeffs + in.offset(row, channel);
    RK_UNROLL
    for (int k = 0; k < kMaxShOpCoeffs; ++k) {
      if (k < in.stored) to[size_t(k) * in.channels] = sums[k];
    }
    for (int k = kMaxShOpCoeffs; k < in.stored; ++k) to[size_t(k) * in.channels] = 0.f;
  }
};

// An element for each sample.
struct ShDirsBackward {
  ShInputs in;
  const float* grad_values;
  float* grad_dirs;

  int size() const { return in.scenes * in.views * in.count; }

  RK_HD void operator()(int sample) const {
    const UnitDirection dir = in.direction(sample);
    Float3 grad_unit = {};
    bool has_grad = false;
    for (int channel = 0; channel < in.channels && in.used > 1 && in.is_active(sample); ++channel) {
      const float grad = grad_values[sample * in.channels + channel];
      if (grad == 0.f) continue;
      has_grad = true;
      in.for_each_term(sample, channel, dir, [&](float coeff, float, const Float3& gradient) {
        grad_unit += gradient * (coeff * grad);
      });
    }
    store3(grad_dirs + 3 * size_t(sample), has_grad ? dir.vjp(grad_unit) : Float3{});
  }
};

// The covariance R diag(s²) Rᵀ of a rotation R and scales s, as its upper triangle.
struct CovarianceInputs {
  const float *quats, *scales;
  int count;

  RK_HD Quaternion<float> quat(size_t row) const { return {quats[4 * row], load3(quats + 4 * row + 1)}; }

  // The rows are the Gaussian's axes, which are R's columns.
  RK_HD Mat33<float> axes(size_t row) const {
    const Quaternion<float> q = quat(row);
    return {q.rotate({1.f, 0.f, 0.f}), q.rotate({0.f, 1.f, 0.f}), q.rotate({0.f, 0.f, 1.f})};
  }
};

struct CovarianceForward {
  CovarianceInputs in;
  float* covars;

  int size() const { return in.count; }

  RK_HD void operator()(size_t row) const {
    const Mat33<float> axes = in.axes(row);
    const Float3 s = load3(in.scales + 3 * row), x = axes.x * s.x, y = axes.y * s.y, z = axes.z * s.z;
    Mat33<float> sum = {};
    sum.add_outer(x, x), sum.add_outer(y, y), sum.add_outer(z, z);
    store3(covars + 6 * row, sum.x), store3(covars + 6 * row + 3, {sum.y.y, sum.y.z, sum.z.z});
  }
};

// With G the symmetric gradient, let M = 2 Rᵀ G R. A scale's gradient is s_i M_ii, and that of a small
// rotation about the Gaussian's own z is M_xy (s_x² - s_y²), and so on in turn.
struct CovarianceBackward {
  CovarianceInputs in;
  const float* grad_covars;
  float *grad_quats, *grad_scales;

  int size() const { return in.count; }

  RK_HD void operator()(size_t row) const {
    const float* g = grad_covars + 6 * row;
    const Mat33<float> twice = {{2 * g[0], g[1], g[2]}, {g[1], 2 * g[3], g[4]}, {g[2], g[4], 2 * g[5]}};
    const Mat33<float> axes = in.axes(row);
    const Mat33<float> m = {axes.matvec(twice.matvec(axes.x)), axes.matvec(twice.matvec(axes.y)),
                            axes.matvec(twice.matvec(axes.z))};
    const Float3 s = load3(in.scales + 3 * row), v = s * s;
    store3(grad_scales + 3 * row, s * Float3{m.x.x, m.y.y, m.z.z});
    const Quaternion<float> grad =
        in.quat(row).rotvec_vjp({m.y.z * (v.y - v.z), m.z.x * (v.z - v.x), m.x.y * (v.x - v.y)});
    grad_quats[4 * row] = grad.w, store3(grad_quats + 4 * row + 1, grad.v);
  }
};

template <class Backend>
struct StandaloneKernels {
  Device device;

  template <class Body>
  void run(const Body& body) const;
};

}  // namespace rk::gaussians3d
