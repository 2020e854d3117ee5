// Ray-sphere intersection, Pulsar's softmax blending function and their derivatives, on any number type of
// core/real.h.
//
// A hit has the weight o k exp(o n / γ), for the opacity o, the closeness k and n = (far - z) / (far - near).
// A pixel is the weighted mean of its hits and the background.
//
// A sphere's centre c is at the distance T, along the unit vector `axis`. With δ = axis - ray, the chord from
// c to the point of the ray that is T away is q = T |δ|, and k = 1 - q / r. The ray passes closest to c after
// s = T (1 - δ² / 2), at the squared distance q² (1 - δ² / 4), and meets the sphere h before that. These
// forms stay precise for a small sphere far away, where T² - s² would not. For an orthographic camera
// the same holds with axis = (c.x, c.y, 0), q = |δ|, s = T = c.z, and no terms in δ².
#pragma once

#include "core/rays.h"
#include "spheres/settings.h"
#include "unsorted_raster/grid_index.h"

namespace rk::spheres {

using unsorted_raster::Inputs;

// A sphere smaller than a pixel has k = 1 on the rays that pass within this many pixels of its centre.
constexpr float kSubpixelRadius = 0.75f;

// Between these values of r / T, `true_outlines` fades from Pulsar's outline, which is then 1% too small, to
// the true one.
constexpr float kLargeRatioBegin = 0.3f, kLargeRatioEnd = 0.5f;

// The δ² of a large sphere's outline, for `ratio` = r / T. The true δ is the chord of asin(r / T).
RK_HD float large_outline_radius2(float ratio) {
  const float exact = 2.f - 2.f * sqrtf(vmax(1.f - ratio * ratio, 0.f)), approximate = ratio * ratio;
  return approximate +
         (exact - approximate) * vmin((ratio - kLargeRatioBegin) / (kLargeRatioEnd - kLargeRatioBegin), 1.f);
}

// The constants of the blending function. Exponents are to base 2.
struct BlendParams {
  float depth_rate;  // how fast an opaque sphere's exponent falls with distance
  float background_exponent;
  float central;  // 1 if the rays share an origin, and 0 if they are parallel
  bool true_outlines;

  BlendParams(const Inputs& in, Settings settings)
      : depth_rate(1 / (double(kLn2) * settings.gamma * (double(in.far) - in.near))),
        background_exponent(settings.background_depth / (double(kLn2) * settings.gamma)),
        central(in.cameras.camera_model != CameraModel::kOrtho),
        true_outlines(settings.true_outlines && central) {}
};

// A sphere in camera space. One that is culled is all zeros.
struct Sphere {
  Float3 axis;
  float inv_angular_radius;  // q / r for a δ of length 1: T / r, or 1 / r if orthographic
  float flat_radius2;        // the δ² within which k = 1: for a subpixel sphere or a true outline
  float peak_exponent;       // the exponent at its nearest point
  float front;               // that point's distance, T - r
  float radius, opacity;

  RK_HD bool visible() const { return radius > 0.f; }

  RK_HD static Sphere from_inputs(const Inputs& in, const BlendParams& params, const Camera<float>& camera,
                                  int primitive) {
    constexpr float kMaxInvAngularRadius = 1e15f;  // so that its square is finite
    const Float3 center = camera.to_camera(in.position(primitive));
    const float radius = in.radii[primitive] * camera.scale(), opacity = in.opacity(primitive);
    const float distance = params.central ? sqrt_rn(dot(center, center)) : center.z;
    const float front = distance - radius, peak_exponent = opacity * params.depth_rate * (in.far - front);
    const float pixel_size = 1.f / sqrtf(fabsf(camera.focal.x * camera.focal.y));
    const bool finite = is_finite(center.x) && is_finite(center.y) && is_finite(peak_exponent) &&
                        is_finite(pixel_size) && pixel_size > 0.f &&
                        is_finite(camera.principal.x + camera.principal.y);
    const bool large = params.true_outlines && radius > kLargeRatioBegin * distance;
    if (!(finite && radius > 0.f && opacity >= 0.f && center.z > (large ? -radius : 0.f) &&
          front >= in.near && front <= in.far)) {
      return {};
    }
    const float inv_angular_radius = vmin((params.central ? distance : 1.f) / radius, kMaxInvAngularRadius);
    const Float3 axis = params.central ? center * (1.f / distance) : Float3{center.x, center.y, 0.f};
    const float flat_radius2 = inv_angular_radius * pixel_size > 1.f
                                   ? (kSubpixelRadius * pixel_size) * (kSubpixelRadius * pixel_size)
                                   : 0.f;
    return {axis,
            inv_angular_radius,
            large ? vmax(large_outline_radius2(radius / distance), flat_radius2) : flat_radius2,
            peak_exponent,
            front,
            radius,
            opacity};
  }

  // The pixels whose rays may hit it.
  RK_HD PixelBox bounding_box(const Inputs& in, const Camera<float>& camera) const {
    constexpr float kSlack = 1.0001f;
    const float chord = kSlack * vmax(1.f / inv_angular_radius, sqrtf(flat_radius2));
    Vec2<float> xs = {axis.x - chord, axis.x + chord}, ys = {axis.y - chord, axis.y + chord};
    if (in.cameras.camera_model != CameraModel::kOrtho) {
      if (!(chord < sqrtf(2.f))) return in.dims.bounds();  // it is a half space or more
      // The sine of the half angle of the cone of rays that hit.
      const float cone_sine = chord * sqrtf(1.f - chord * chord / 4);
      if (in.cameras.camera_model == CameraModel::kPinhole) {
        xs = pinhole_bounds(axis.x, cone_sine), ys = pinhole_bounds(axis.y, cone_sine);
      } else {
        fisheye_bounds(cone_sine, xs, ys);
      }
    }
    const auto to_pixels = [](Vec2<float> range, float focal, float principal) {
      return Vec2<float>{(focal > 0.f ? range.x : range.y) * focal + principal,
                         (focal > 0.f ? range.y : range.x) * focal + principal};
    };
    xs = to_pixels(xs, camera.focal.x, camera.principal.x),
    ys = to_pixels(ys, camera.focal.y, camera.principal.y);
    return unsorted_raster::pixel_bounds(in.dims, xs.x, ys.x, xs.y, ys.y);
  }

 private:
  // The least and the greatest x / z in the cone, as tan(φ ∓ β). Here φ is the axis's angle in the x, z
  // plane, and sin β is `cone_sine` over the axis's length in that plane.
  RK_HD Vec2<float> pinhole_bounds(float x, float cone_sine) const {
    const float cosine = sqrtf(vmax(x * x + axis.z * axis.z - cone_sine * cone_sine, 0.f));
    const float low = axis.z * cosine + x * cone_sine, high = axis.z * cosine - x * cone_sine;
    return {cosine > 0.f && low > 0.f ? (x * cosine - axis.z * cone_sine) / low : -INFINITY,
            cosine > 0.f && high > 0.f ? (x * cosine + axis.z * cone_sine) / high : INFINITY};
  }

  // Bounds the cone in a fisheye's normalised coordinates. A fisheye stretches an arc by at most θ / sin θ,
  // for the largest angle θ from its axis.
  RK_HD void fisheye_bounds(float cone_sine, Vec2<float>& xs, Vec2<float>& ys) const {
    const float off_axis = vmax(sqrtf(axis.x * axis.x + axis.y * axis.y), kOnAxis);
    const float angle = atan2f(off_axis, axis.z), half_angle = asinf(vmin(cone_sine, 1.f));
    const float half_extent =
        half_angle * (angle + half_angle) / vmax(vsin(angle + half_angle), kOnAxis) + kOnAxis;
    const float x = axis.x * angle / off_axis, y = axis.y * angle / off_axis;
    xs = {x - half_extent, x + half_extent};
    ys = {y - half_extent, y + half_extent};
  }
};

// The z of the ray of a pixel that has none. It hits nothing.
constexpr float kNoRay = 1e18f;

// A ray-sphere intersection. On a miss, `closeness` and `sag` are zero, and only `delta` is also valid.
template <class T>
struct Hit {
  Vec3<T> delta;
  T length, offset;  // |δ| and q / r
  T versine;         // 1 - s / T
  T half_chord;      // h / r
  T closeness;
  T sag;  // z minus the sphere's `front`

  RK_HD auto is_hit() const { return closeness > 0.f; }

  RK_HD Hit(const Sphere& s, const BlendParams& params, const Vec3<T>& ray)
      : delta(broadcast<T>(s.axis) - ray) {
    const T delta2 = dot(delta, delta);
    length = vsqrt(delta2), offset = length * s.inv_angular_radius, versine = (.5f * params.central) * delta2;
    closeness = delta2 < s.flat_radius2 ? broadcast<T>(1.f) : vmax(1.f - offset, T{});
    half_chord = vsqrt(vmax(1.f - offset * offset * (1.f - .5f * versine), T{}));
    sag = is_hit() ? s.radius * (1.f - half_chord - versine * s.inv_angular_radius) : T{};
  }

  // The hit's exponent minus `max_exponent`. At a small γ that and the sphere's peak are large and close, so
  // they are subtracted first.
  RK_HD T shifted_exponent(const Sphere& s, const BlendParams& params, T max_exponent) const {
    return (s.peak_exponent - max_exponent) - (s.opacity * params.depth_rate) * sag;
  }
};

// The range of a shifted exponent. It is at most 0 but for rounding, as the pixel's largest is subtracted.
constexpr float kMinShifted = -126.f, kMaxShifted = 1.f;

template <class T>
RK_HD T clamped_exp2(T shifted) {
#ifdef __CUDA_ARCH__
  return vexp2(vmin(shifted, kMaxShifted));
#else
  return vexp2(clamp(shifted, broadcast<T>(kMinShifted), broadcast<T>(kMaxShifted)));
#endif
}

// One ray's blend, as an online softmax: the sums are divided by 2^max_exponent, the largest term so far.
// Distances are relative to the `front` of the sphere that has it, so that their differences stay precise.
template <class T, int C>
struct OnlineSoftmax {
  Vec3<T> ray;
  T max_exponent, front, weight, distance, sums[C];

  RK_HD void add(const Sphere& s, const BlendParams& params, const float* features) {
    const Hit<T> hit(s, params, ray);
    const T exponent = hit.shifted_exponent(s, params, T{});
    const auto is_new_max = hit.is_hit() && exponent > max_exponent;
    const T new_max = is_new_max ? exponent : max_exponent,
            new_front = is_new_max ? broadcast<T>(s.front) : front;
    const T rescale = clamped_exp2(max_exponent - new_max);
    const T hit_weight = s.opacity * hit.closeness * clamped_exp2(hit.shifted_exponent(s, params, new_max));
    distance =
        (distance + weight * (front - new_front)) * rescale + hit_weight * ((s.front - new_front) + hit.sag);
    max_exponent = new_max, front = new_front, weight = weight * rescale + hit_weight;
    for (int k = 0; k < C; ++k) sums[k] = sums[k] * rescale + hit_weight * features[k];
  }

  // Merges the same ray's blend of other spheres.
  RK_HD void merge(const OnlineSoftmax& other) {
    const auto is_new_max = other.max_exponent > max_exponent;
    const T new_max = is_new_max ? other.max_exponent : max_exponent,
            new_front = is_new_max ? other.front : front;
    const T rescale = clamped_exp2(max_exponent - new_max),
            other_rescale = clamped_exp2(other.max_exponent - new_max);
    distance = (distance + weight * (front - new_front)) * rescale +
               (other.distance + other.weight * (other.front - new_front)) * other_rescale;
    max_exponent = new_max, front = new_front, weight = weight * rescale + other.weight * other_rescale;
    for (int k = 0; k < C; ++k) sums[k] = sums[k] * rescale + other.sums[k] * other_rescale;
  }
};

// The derivatives of one hit, from the gradient of its weight and the gradient that its z gets directly.
template <class T>
struct HitGradient {
  // The centre's gradient is along_delta δ + along_axis axis, with z for the axis if the rays are parallel.
  T along_delta, along_axis;
  T radius, opacity;

  // `exp_weight` is the weight divided by o k. It and `grad_weight` are zero on a miss.
  RK_HD HitGradient(const Sphere& s, const BlendParams& params, const Hit<T>& hit, T exp_weight,
                    T grad_weight, T grad_z) {
    constexpr float kMinHalfChord = 1e-3f;  // or a subpixel sphere's rim has an infinite derivative
    const T grad_coefficient = grad_weight * exp_weight, scaled = grad_coefficient * hit.closeness;
    const T exponent = kLn2 * hit.shifted_exponent(s, params, T{});
    opacity = scaled * (1.f + exponent);
    grad_z -= scaled * (s.opacity * s.opacity * params.depth_rate * kLn2);

    const auto has_falloff =
        hit.is_hit() && !(dot(hit.delta, hit.delta) < s.flat_radius2) && hit.length > 0.f;
    const T grad_q = grad_coefficient * (-s.opacity / s.radius);
    const T via_closeness = has_falloff ? grad_q / hit.length : T{};
    const T via_half_chord = hit.is_hit() && hit.half_chord > 0.f
                                 ? grad_z / vmax(hit.half_chord, broadcast<T>(kMinHalfChord))
                                 : T{};
    radius = -(has_falloff ? grad_q * hit.offset : T{}) - via_half_chord;

    // From ∂q/∂c = (δ + versine axis) / |δ| and ∂z/∂c = ray + T (δ + versine ray) / h, with ray = axis - δ.
    const T versine = hit.is_hit() ? hit.versine : T{}, via_z = via_half_chord * s.inv_angular_radius;
    along_delta = via_closeness + via_z * (1.f - versine) - params.central * grad_z;
    along_axis = versine * (via_closeness + via_z) + grad_z;
  }
};

}  // namespace rk::spheres
