// The maths of EWA projection, forward and backward, on any number type of core/real.h.
//
// With A the Jacobian of the pixel by the world position, a Gaussian with covariance W has the covariance S =
// A W Aᵀ in the image, and Σ = S + blur I once blurred. The splat holds a triangular U: UᵀU = Σ⁻¹.
#pragma once

#include "gaussians3d/project.h"

namespace rk::gaussians3d {

// The floor of antialiasing's factor on the opacity (gsplat: compensations).
constexpr float kMinCompensation = 0.005f;
// The radii span at most this many standard deviations.
constexpr float kMaxRadiusSigmas = 3.33f;

// A covariance in the image, in square pixels.
template <class T>
struct Cov2D {
  T xx, xy, yy, determinant;
};

// The gradient of S is ½ Uᵀ G U, plus what its determinant and trace add.
template <class T>
struct Cov2DGradient {
  T a, b, c, blur;
  T g_uu, g_uv, g_vv;
  T determinant, trace;

  // Twice that gradient times a matrix, but for the determinant's part. `u` is the first row of U times it.
  RK_HD Mat23<T> twice_matmul(const Mat23<T>& rows, const Vec3<T>& u) const {
    const Vec3<T> v = rows.y * c;
    const Vec3<T> gu = u * g_uu + v * g_uv, gv = u * g_uv + v * g_vv;
    return {gu * a + rows.x * (2.f * trace), gu * b + gv * c + rows.y * (2.f * trace)};
  }
};

// A shape given as a rotation R and scales s, so that S = B Bᵀ for B = A R diag(s).
template <class T>
struct QuatScale {
  Quaternion<T> quat;
  Vec3<T> scales;

  template <class Float, class Visit>
  RK_HD void for_each(const GaussianArrays<Float>& arrays, Visit visit) {
    visit(quat.w, arrays.quats, 4, 0), visit(quat.v.x, arrays.quats, 4, 1);
    visit(quat.v.y, arrays.quats, 4, 2), visit(quat.v.z, arrays.quats, 4, 3);
    visit(scales.x, arrays.scales, 3, 0), visit(scales.y, arrays.scales, 3, 1);
    visit(scales.z, arrays.scales, 3, 2);
  }

  // The determinant is the squared area between B's rows: xx yy - xy² would cancel.
  RK_HD Cov2D<T> cov2d(const Mat23<T>& a) const {
    const Vec3<T> x = quat.inverse().rotate(a.x) * scales, y = quat.inverse().rotate(a.y) * scales;
    return {dot(x, x), dot(x, y), dot(y, y), dot(cross(x, y), cross(x, y))};
  }

  // Returns A's gradient. A small rotation ω of the Gaussian's axes moves each row r of A R by r × ω.
  RK_HD Mat23<T> cov2d_vjp(const Mat23<T>& a, const Cov2DGradient<T>& grad_s, QuatScale& grad) const {
    const Mat23<T> rotated = {quat.inverse().rotate(a.x), quat.inverse().rotate(a.y)};
    const Mat23<T> b = {rotated.x * scales, rotated.y * scales};
    const Vec3<T> area = cross(b.x, b.y), grad_area = area * (2.f * grad_s.determinant);
    // U's first row is a c² (Σyy, -Σxy). Its product with B cancels for a long, thin Gaussian, but this
    // triple product does not.
    const Vec3<T> u = (cross(b.y, area) + b.x * grad_s.blur) * (grad_s.a * grad_s.c * grad_s.c);
    Mat23<T> grad_b = grad_s.twice_matmul(b, u);
    grad_b.x += cross(b.y, grad_area), grad_b.y += cross(grad_area, b.x);
    const Mat23<T> grad_rotated = {grad_b.x * scales, grad_b.y * scales};
    grad.scales = grad_b.x * rotated.x + grad_b.y * rotated.y;
    grad.quat = quat.rotvec_vjp(cross(grad_rotated.x, rotated.x) + cross(grad_rotated.y, rotated.y));
    return {quat.rotate(grad_rotated.x), quat.rotate(grad_rotated.y)};
  }
};

// A shape given as W itself.
template <class T>
struct Cov3D {
  T xx, xy, xz, yy, yz, zz;

  template <class Float, class Visit>
  RK_HD void for_each(const GaussianArrays<Float>& arrays, Visit visit) {
    visit(xx, arrays.scales, 6, 0), visit(xy, arrays.scales, 6, 1), visit(xz, arrays.scales, 6, 2);
    visit(yy, arrays.scales, 6, 3), visit(yz, arrays.scales, 6, 4), visit(zz, arrays.scales, 6, 5);
  }

  RK_HD Mat33<T> matrix() const { return {{xx, xy, xz}, {xy, yy, yz}, {xz, yz, zz}}; }

  RK_HD Cov2D<T> cov2d(const Mat23<T>& a) const {
    const Vec3<T> x = matrix().matvec(a.x), y = matrix().matvec(a.y);
    const T sxx = dot(a.x, x), sxy = dot(a.x, y), syy = dot(a.y, y);
    return {sxx, sxy, syy, sxx * syy - sxy * sxy};
  }

  // With Z twice S's gradient times A: A's gradient is Z W, and W's is ½ Aᵀ Z.
  RK_HD Mat23<T> cov2d_vjp(const Mat23<T>& a, const Cov2DGradient<T>& grad_s, Cov3D& grad) const {
    const Cov2D<T> s = cov2d(a);
    Mat23<T> z = grad_s.twice_matmul(a, a.x * grad_s.a + a.y * grad_s.b);
    z.x += (a.x * s.yy - a.y * s.xy) * (2.f * grad_s.determinant);
    z.y += (a.y * s.xx - a.x * s.xy) * (2.f * grad_s.determinant);
    Mat33<T> twice = {};
    twice.add_outer(a.x, z.x), twice.add_outer(a.y, z.y);
    grad = {.5f * twice.x.x, twice.x.y, twice.x.z, .5f * twice.y.y, twice.y.z, .5f * twice.z.z};
    return {matrix().matvec(z.x), matrix().matvec(z.y)};
  }
};

// One Gaussian's geometry and opacity. Its gradient has the same form.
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

// The projection of one Gaussian by one camera. Where it is not `visible()`, its results may be anything, NaN
// included.
template <class T, template <class> class Shape>
class Projection {
 public:
  RK_HD Projection(const ProjectInputs& in, const Camera<T>& camera, const Gaussian<T, Shape>& gaussian)
      : in_(in), camera_(camera), gaussian_(gaussian), point_(camera.to_camera(gaussian.mean)) {
    projected_ = project_point(in.cameras, camera, point_);
    jacobian_ = {camera.rotation.transposed_matvec(projected_.jacobian.x),
                 camera.rotation.transposed_matvec(projected_.jacobian.y)};
    const Cov2D<T> s = gaussian.shape.cov2d(jacobian_);
    unblurred_determinant_ = s.determinant, determinant_increase_ = in.blur * (s.xx + s.yy + in.blur);
    blurred_ = {s.xx + in.blur, s.xy, s.yy + in.blur, s.determinant + determinant_increase_};
    compensation_ = broadcast<T>(1.f);
    if (in.antialiased) {
      compensation_ = vmax(vsqrt(s.determinant / blurred_.determinant), broadcast<T>(kMinCompensation));
    }
    const T opacity = gaussian.opacity * compensation_;
    const T c = kSigmasToUv / vsqrt(blurred_.yy), ab_scale = c / vsqrt(blurred_.determinant);
    splat = {.x = projected_.pixel.x,
             .y = projected_.pixel.y,
             .a = blurred_.yy * ab_scale,
             .b = -blurred_.xy * ab_scale,
             .c = c,
             .log_opacity = vlog2(opacity),
             .depth = point_.z,
             .opacity = opacity};
    const T max_exponent = vmax(splat.log_opacity - kLogMinAlpha, T{});
    const T radius_sigmas = vmin(vsqrt(2 * kLn2 * max_exponent), broadcast<T>(kMaxRadiusSigmas));
    radii = {vceil(radius_sigmas * vsqrt(blurred_.xx)), vceil(radius_sigmas * vsqrt(blurred_.yy))};
  }

  RK_HD auto visible() const {
    const T sum = splat.x + splat.y + splat.a + splat.b + splat.depth + splat.opacity + blurred_.determinant;
    return sum - sum == 0.f && splat.depth >= in_.near && splat.depth <= in_.far &&
           blurred_.determinant > 0.f && splat.opacity >= kMinAlpha &&
           vmax(radii.x, radii.y) > in_.radius_clip && splat.x + radii.x > 0.f &&
           splat.x - radii.x < float(in_.cameras.width) && splat.y + radii.y > 0.f &&
           splat.y - radii.y < float(in_.cameras.height);
  }

  // Returns the Gaussian's gradient and sets the camera's. `grad_view_dir` comes from the SH colour.
  RK_HD Gaussian<T, Shape> vjp(const SplatOf<T>& grad_splat, const Vec3<T>& grad_view_dir,
                               Camera<T>& grad_camera) const {
    Gaussian<T, Shape> grad;
    const T grad_ln_opacity = grad_splat.log_opacity * (1 / kLn2) + grad_splat.opacity * splat.opacity;
    grad.opacity = grad_ln_opacity * compensation_ / splat.opacity;
    const Mat23<T> grad_jacobian =
        gaussian_.shape.cov2d_vjp(jacobian_, cov2d_gradient(grad_splat, grad_ln_opacity), grad.shape);

    grad_camera = Camera<T>();
    grad_camera.rotation.add_outer(projected_.jacobian.x, grad_jacobian.x);
    grad_camera.rotation.add_outer(projected_.jacobian.y, grad_jacobian.y);
    const ProjectedPoint<T> grad_projected = {
        {grad_splat.x, grad_splat.y},
        {camera_.rotation.matvec(grad_jacobian.x), camera_.rotation.matvec(grad_jacobian.y)}};
    Vec3<T> grad_point = project_point_vjp(in_.cameras, camera_, point_, grad_projected, grad_camera);
    grad_point.z += grad_splat.depth;
    camera_.view_dir_vjp(grad_view_dir, grad_camera);
    grad.mean = camera_.to_camera_vjp(gaussian_.mean, grad_point, grad_camera) + grad_view_dir;
    return grad;
  }

  SplatOf<T> splat;
  Vec2<T> radii;  // whole pixels

 private:
  // The gradient of S. G is the symmetric matrix whose upper triangle is that of -Ū Uᵀ. The logarithm of the
  // compensation is ½ ln det S - ½ ln det Σ, where det Σ = det S + blur (trace S + blur).
  RK_HD Cov2DGradient<T> cov2d_gradient(const SplatOf<T>& grad, T grad_ln_opacity) const {
    const auto compensated = compensation_ > (in_.antialiased ? kMinCompensation : 1.f);
    const T half = .5f * grad_ln_opacity / blurred_.determinant;
    constexpr float kUvToSigmas = 1 / kSigmasToUv;
    return {.a = splat.a * kUvToSigmas,
            .b = splat.b * kUvToSigmas,
            .c = splat.c * kUvToSigmas,
            .blur = broadcast<T>(in_.blur),
            .g_uu = -(grad.a * splat.a + grad.b * splat.b),
            .g_uv = -grad.b * splat.c,
            .g_vv = -grad.c * splat.c,
            .determinant = compensated ? half * (determinant_increase_ / unblurred_determinant_) : T{},
            .trace = compensated ? -half * in_.blur : T{}};
  }

  const ProjectInputs& in_;
  const Camera<T>& camera_;
  const Gaussian<T, Shape>& gaussian_;
  Vec3<T> point_;
  ProjectedPoint<T> projected_;
  Mat23<T> jacobian_;  // A
  Cov2D<T> blurred_;
  T unblurred_determinant_, determinant_increase_, compensation_;
};

// Whether any gradient reached a Gaussian. None does if it is culled or occluded.
RK_HD bool has_gradient(Splat grad_splat, const Float3& grad_color) {
  float total = fabsf(grad_color.x) + fabsf(grad_color.y) + fabsf(grad_color.z);
  grad_splat.for_each([&](float value, int) { total += fabsf(value); });
  return total != 0.f;
}

// Writes a splat's means2d, radii and conic. A culled splat is passed as zeros.
RK_HD void write_extras(const ProjectOutputs& out, size_t primitive, const Splat& s, float radius_x,
                        float radius_y) {
  constexpr float kMaxRadius = 1e9f;  // fits an int
  out.means2d[2 * primitive] = s.x, out.means2d[2 * primitive + 1] = s.y;
  out.radii[2 * primitive] = int(vmin(radius_x, kMaxRadius));
  out.radii[2 * primitive + 1] = int(vmin(radius_y, kMaxRadius));
  store3(out.conics + 3 * primitive, Float3{s.a * s.a, s.a * s.b, s.b * s.b + s.c * s.c} * (2 * kLn2));
}

}  // namespace rk::gaussians3d
