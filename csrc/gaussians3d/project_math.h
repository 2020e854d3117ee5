// The geometry of projection, forward and backward, on any number type of core/real.h.
//
// With A the derivative of the pixel by the world position, a Gaussian with covariance W has the covariance
// S = A W Aᵀ in the image, and Σ = S + blur I once blurred. The splat holds a triangular U: UᵀU = Σ⁻¹.
#pragma once

#include "gaussians3d/project.h"

namespace rk::gaussians3d {

// Under this share of its opacity, antialiasing dims a Gaussian no further.
constexpr float kMinDimming = 0.005f;
// The radii span at most this many standard deviations.
constexpr float kWidestReach = 3.33f;

template <class T>
struct Spread {
  T xx, xy, yy, determinant;
};

// The gradient of S is ½ Uᵀ G U, plus what its determinant and trace add.
template <class T>
struct SpreadGradient {
  T a, b, c, blur;
  T g_uu, g_uv, g_vv;
  T determinant, trace;

  // Twice that gradient times a matrix, but for the determinant's part. `u` is the first row of U times it.
  RK_HD Mat23<T> twice_times(const Mat23<T>& rows, const Vec3<T>& u) const {
    const Vec3<T> v = rows.y * c;
    const Vec3<T> gu = u * g_uu + v * g_uv, gv = u * g_uv + v * g_vv;
    return {gu * a + rows.x * (2.f * trace), gu * b + gv * c + rows.y * (2.f * trace)};
  }
};

// A shape given as a rotation R and scales s, so that S = B Bᵀ for B = A R diag(s).
template <class T>
struct Axes {
  Quaternion<T> turn;
  Vec3<T> scales;

  template <class Float, class Visit>
  RK_HD void for_each(const GaussianArrays<Float>& arrays, Visit visit) {
    visit(turn.w, arrays.quats, 4, 0), visit(turn.v.x, arrays.quats, 4, 1);
    visit(turn.v.y, arrays.quats, 4, 2), visit(turn.v.z, arrays.quats, 4, 3);
    visit(scales.x, arrays.scales, 3, 0), visit(scales.y, arrays.scales, 3, 1);
    visit(scales.z, arrays.scales, 3, 2);
  }

  // The determinant is the squared area between B's rows: xx yy - xy² would cancel.
  RK_HD Spread<T> spread(const Mat23<T>& a) const {
    const Vec3<T> x = turn.inverse().rotate(a.x) * scales, y = turn.inverse().rotate(a.y) * scales;
    return {dot(x, x), dot(x, y), dot(y, y), dot(cross(x, y), cross(x, y))};
  }

  // Returns A's gradient. A small turn ω of the Gaussian's axes moves each row r of A R by r × ω.
  RK_HD Mat23<T> spread_vjp(const Mat23<T>& a, const SpreadGradient<T>& grad_s, Axes& grad) const {
    const Mat23<T> turned = {turn.inverse().rotate(a.x), turn.inverse().rotate(a.y)};
    const Mat23<T> b = {turned.x * scales, turned.y * scales};
    const Vec3<T> area = cross(b.x, b.y), grad_area = area * (2.f * grad_s.determinant);
    // U's first row is a c² (Σyy, -Σxy). Times B that cancels along a needle, but this triple product does
    // not.
    const Vec3<T> u = (cross(b.y, area) + b.x * grad_s.blur) * (grad_s.a * grad_s.c * grad_s.c);
    Mat23<T> grad_b = grad_s.twice_times(b, u);
    grad_b.x += cross(b.y, grad_area), grad_b.y += cross(grad_area, b.x);
    const Mat23<T> grad_turned = {grad_b.x * scales, grad_b.y * scales};
    grad.scales = grad_b.x * turned.x + grad_b.y * turned.y;
    grad.turn = turn.rotvec_vjp(cross(grad_turned.x, turned.x) + cross(grad_turned.y, turned.y));
    return {turn.rotate(grad_turned.x), turn.rotate(grad_turned.y)};
  }
};

// A shape given as W itself.
template <class T>
struct Covariance {
  T xx, xy, xz, yy, yz, zz;

  template <class Float, class Visit>
  RK_HD void for_each(const GaussianArrays<Float>& arrays, Visit visit) {
    visit(xx, arrays.scales, 6, 0), visit(xy, arrays.scales, 6, 1), visit(xz, arrays.scales, 6, 2);
    visit(yy, arrays.scales, 6, 3), visit(yz, arrays.scales, 6, 4), visit(zz, arrays.scales, 6, 5);
  }

  RK_HD Mat33<T> matrix() const { return {{xx, xy, xz}, {xy, yy, yz}, {xz, yz, zz}}; }

  RK_HD Spread<T> spread(const Mat23<T>& a) const {
    const Vec3<T> x = matrix().matvec(a.x), y = matrix().matvec(a.y);
    const T sxx = dot(a.x, x), sxy = dot(a.x, y), syy = dot(a.y, y);
    return {sxx, sxy, syy, sxx * syy - sxy * sxy};
  }

  // With Z twice S's gradient times A: A's gradient is Z W, and W's is ½ Aᵀ Z.
  RK_HD Mat23<T> spread_vjp(const Mat23<T>& a, const SpreadGradient<T>& grad_s, Covariance& grad) const {
    const Spread<T> s = spread(a);
    Mat23<T> z = grad_s.twice_times(a, a.x * grad_s.a + a.y * grad_s.b);
    z.x += (a.x * s.yy - a.y * s.xy) * (2.f * grad_s.determinant);
    z.y += (a.y * s.xx - a.x * s.xy) * (2.f * grad_s.determinant);
    Mat33<T> twice = {};
    twice.add_outer(a.x, z.x), twice.add_outer(a.y, z.y);
    grad = {.5f * twice.x.x, twice.x.y, twice.x.z, .5f * twice.y.y, twice.y.z, .5f * twice.z.z};
    return {matrix().matvec(z.x), matrix().matvec(z.y)};
  }
};

// A Gaussian's gradient has the same form.
template <class T, template <class> class Shape>
struct Gaussian {
  Vec3<T> mean;
  Shape<T> shape;
  T opacity;

  // Calls visit(value, array, columns, column) for each number.
  template <class Float, class Visit>
  RK_HD void for_each(const GaussianArrays<Float>& arrays, Visit visit) {
    visit(mean.x, arrays.means, 3, 0), visit(mean.y, arrays.means, 3, 1), visit(mean.z, arrays.means, 3, 2);
    shape.for_each(arrays, visit);
    visit(opacity, arrays.opacities, 1, 0);
  }
};

// One Gaussian through one camera. Where it is not `visible()`, its results may be anything, NaN included.
template <class T, template <class> class Shape>
class Projection {
 public:
  RK_HD Projection(const ProjectInputs& in, const Camera<T>& camera, const Gaussian<T, Shape>& gaussian)
      : in_(in), camera_(camera), gaussian_(gaussian), point_(camera.to_camera(gaussian.mean)) {
    projected_ = project_point(in.cameras, camera, point_);
    slope_ = {camera.rotation.transposed_matvec(projected_.jacobian.x),
              camera.rotation.transposed_matvec(projected_.jacobian.y)};
    const Spread<T> s = gaussian.shape.spread(slope_);
    sharp_determinant_ = s.determinant, widening_ = in.blur * (s.xx + s.yy + in.blur);
    blurred_ = {s.xx + in.blur, s.xy, s.yy + in.blur, s.determinant + widening_};
    dimming_ = broadcast<T>(1.f);
    if (in.antialiased) {
      dimming_ = vmax(vsqrt(s.determinant / blurred_.determinant), broadcast<T>(kMinDimming));
    }
    const T opacity = gaussian.opacity * dimming_;
    const T c = kSigmasToBits / vsqrt(blurred_.yy), slant = c / vsqrt(blurred_.determinant);
    splat = {.x = projected_.pixel.x,
             .y = projected_.pixel.y,
             .a = blurred_.yy * slant,
             .b = -blurred_.xy * slant,
             .c = c,
             .log_opacity = vlog2(opacity),
             .depth = point_.z,
             .opacity = opacity};
    const T bits = vmax(splat.log_opacity - kLogMinAlpha, T{});
    const T reach = vmin(vsqrt(2 * kLn2 * bits), broadcast<T>(kWidestReach));
    radii = {vceil(reach * vsqrt(blurred_.xx)), vceil(reach * vsqrt(blurred_.yy))};
  }

  RK_HD auto visible() const {
    const T all = splat.x + splat.y + splat.a + splat.b + splat.depth + splat.opacity + blurred_.determinant;
    return all - all == 0.f && splat.depth >= in_.near && splat.depth <= in_.far &&
           blurred_.determinant > 0.f && splat.opacity >= kMinAlpha &&
           vmax(radii.x, radii.y) > in_.radius_clip && splat.x + radii.x > 0.f &&
           splat.x - radii.x < float(in_.cameras.width) && splat.y + radii.y > 0.f &&
           splat.y - radii.y < float(in_.cameras.height);
  }

  // `grad_sight` is the gradient of the line of sight, through the colour.
  RK_HD Gaussian<T, Shape> vjp(const SplatOf<T>& grad_splat, const Vec3<T>& grad_sight,
                               Camera<T>& grad_camera) const {
    Gaussian<T, Shape> grad;
    const T grad_ln_opacity = grad_splat.log_opacity * (1 / kLn2) + grad_splat.opacity * splat.opacity;
    grad.opacity = grad_ln_opacity * dimming_ / splat.opacity;
    const Mat23<T> grad_slope =
        gaussian_.shape.spread_vjp(slope_, spread_gradient(grad_splat, grad_ln_opacity), grad.shape);

    grad_camera = Camera<T>();
    grad_camera.rotation.add_outer(projected_.jacobian.x, grad_slope.x);
    grad_camera.rotation.add_outer(projected_.jacobian.y, grad_slope.y);
    const ProjectedPoint<T> grad_landing = {
        {grad_splat.x, grad_splat.y},
        {camera_.rotation.matvec(grad_slope.x), camera_.rotation.matvec(grad_slope.y)}};
    Vec3<T> grad_point = project_point_vjp(in_.cameras, camera_, point_, grad_landing, grad_camera);
    grad_point.z += grad_splat.depth;
    camera_.view_dir_vjp(grad_sight, grad_camera);
    grad.mean = camera_.to_camera_vjp(gaussian_.mean, grad_point, grad_camera) + grad_sight;
    return grad;
  }

  SplatOf<T> splat;
  Vec2<T> radii;  // whole pixels

 private:
  // G is the symmetric matrix whose upper triangle is that of -Ū Uᵀ. The logarithm of the dimming is
  // ½ ln det S - ½ ln det Σ, where det Σ = det S + blur (trace S + blur).
  RK_HD SpreadGradient<T> spread_gradient(const SplatOf<T>& grad, T grad_ln_opacity) const {
    const auto dimmed = dimming_ > (in_.antialiased ? kMinDimming : 1.f);
    const T half = .5f * grad_ln_opacity / blurred_.determinant;
    constexpr float kBitsToSigmas = 1 / kSigmasToBits;
    return {.a = splat.a * kBitsToSigmas,
            .b = splat.b * kBitsToSigmas,
            .c = splat.c * kBitsToSigmas,
            .blur = broadcast<T>(in_.blur),
            .g_uu = -(grad.a * splat.a + grad.b * splat.b),
            .g_uv = -grad.b * splat.c,
            .g_vv = -grad.c * splat.c,
            .determinant = dimmed ? half * (widening_ / sharp_determinant_) : T{},
            .trace = dimmed ? -half * in_.blur : T{}};
  }

  const ProjectInputs& in_;
  const Camera<T>& camera_;
  const Gaussian<T, Shape>& gaussian_;
  Vec3<T> point_;
  ProjectedPoint<T> projected_;
  Mat23<T> slope_;  // A
  Spread<T> blurred_;
  T sharp_determinant_, widening_, dimming_;
};

// Whether any gradient reached a Gaussian. None does if it is culled or hidden.
RK_HD bool is_reached(Splat grad_splat, const Float3& grad_color) {
  float total = fabsf(grad_color.x) + fabsf(grad_color.y) + fabsf(grad_color.z);
  grad_splat.for_each([&](float value, int) { total += fabsf(value); });
  return total != 0.f;
}

// Given zeros for a splat that is culled.
RK_HD void write_extras(const Projected& out, size_t item, const Splat& s, float radius_x, float radius_y) {
  constexpr float kLargestRadius = 1e9f;  // fits an int
  out.centers[2 * item] = s.x, out.centers[2 * item + 1] = s.y;
  out.radii[2 * item] = int(vmin(radius_x, kLargestRadius));
  out.radii[2 * item + 1] = int(vmin(radius_y, kLargestRadius));
  store3(out.conics + 3 * item, Float3{s.a * s.a, s.a * s.b, s.b * s.b + s.c * s.c} * (2 * kLn2));
}

}  // namespace rk::gaussians3d
