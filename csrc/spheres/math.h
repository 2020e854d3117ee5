// One sphere against one ray, on any number type of core/real.h.
//
// A hit has the weight o k exp(o n / γ), for the opacity o, the closeness k and n = (far - z) / (far - near).
// A pixel is the weighted mean of its hits and the background.
//
// A sphere's centre c is at the distance T, along the unit vector `axis`. With δ = axis - ray, the chord from
// c to the point of the ray that is T away is q = T |δ|, and k = 1 - q / r. The ray passes closest to c after
// s = T (1 - δ² / 2), at the squared distance q² (1 - δ² / 4), and meets the sphere h before that. These
// forms keep their digits for a small sphere far away, where T² - s² would not. For an orthographic camera
// the same holds with axis = (c.x, c.y, 0), q = |δ|, s = T = c.z, and no terms in δ².
#pragma once

#include "core/rays.h"
#include "spheres/settings.h"
#include "unsorted_raster/grid_index.h"

namespace rk::spheres {

using unsorted_raster::Inputs;

// A sphere smaller than a pixel is a dot, with k = 1, on the rays that pass within this many pixels.
constexpr float kDotPixels = 0.75f;

// Between these values of r / T, `true_outlines` goes over from Pulsar's outline, which is then 1% too small.
constexpr float kLargeFrom = 0.3f, kLargeTo = 0.5f;

// The δ² of the outline of a sphere with r / T above kLargeFrom. The true δ is the chord of asin(r / T).
RK_HD float large_outline(float ratio) {
  const float exact = 2.f - 2.f * sqrtf(vmax(1.f - ratio * ratio, 0.f)), approximate = ratio * ratio;
  return approximate + (exact - approximate) * vmin((ratio - kLargeFrom) / (kLargeTo - kLargeFrom), 1.f);
}

// Exponents are to base 2.
struct Softness {
  float rate;        // of an opaque sphere's exponent, with distance
  float background;  // its exponent
  float round;       // 1 if the rays fan out, and 0 if they are parallel
  bool true_outlines;

  Softness(const Inputs& in, Settings settings)
      : rate(1 / (double(kLn2) * settings.gamma * (double(in.far) - in.near))),
        background(settings.background_depth / (double(kLn2) * settings.gamma)),
        round(in.cameras.camera_model != CameraModel::kOrtho),
        true_outlines(settings.true_outlines && round) {}
};

// One that is not drawn is all zeros.
struct Sphere {
  Float3 axis;
  float narrowness;  // q / r for a δ of length 1
  float dot_limit;   // the δ² within which k = 1: for a dot, or for a true outline
  float peak;        // the exponent at its nearest point
  float front;       // that point's distance, T - r
  float radius, opacity;

  RK_HD bool drawn() const { return radius > 0.f; }

  RK_HD static Sphere of(const Inputs& in, const Softness& softness, const Camera<float>& camera, int item) {
    constexpr float kNarrowest = 1e15f;  // leaves room for its square
    const Float3 center = camera.to_camera(in.position(item));
    const float radius = in.radii[item] * camera.scale(), opacity = in.opacity(item);
    const float distance = softness.round ? sqrt_rn(dot(center, center)) : center.z;
    const float front = distance - radius, peak = opacity * softness.rate * (in.far - front);
    const float pixel = 1.f / sqrtf(fabsf(camera.focal.x * camera.focal.y));
    const bool finite = is_finite(center.x) && is_finite(center.y) && is_finite(peak) && is_finite(pixel) &&
                        pixel > 0.f && is_finite(camera.principal.x + camera.principal.y);
    const bool large = softness.true_outlines && radius > kLargeFrom * distance;
    if (!(finite && radius > 0.f && opacity >= 0.f && center.z > (large ? -radius : 0.f) &&
          front >= in.near && front <= in.far)) {
      return {};
    }
    const float narrowness = vmin((softness.round ? distance : 1.f) / radius, kNarrowest);
    const Float3 axis = softness.round ? center * (1.f / distance) : Float3{center.x, center.y, 0.f};
    const float dot_limit = narrowness * pixel > 1.f ? (kDotPixels * pixel) * (kDotPixels * pixel) : 0.f;
    return {axis,   narrowness, large ? vmax(large_outline(radius / distance), dot_limit) : dot_limit,
            peak,   front,      radius,
            opacity};
  }

  // The pixels whose rays may hit it.
  RK_HD PixelBox box(const Inputs& in, const Camera<float>& camera) const {
    constexpr float kSlack = 1.0001f;
    const float chord = kSlack * vmax(1.f / narrowness, sqrtf(dot_limit));
    Vec2<float> across = {axis.x - chord, axis.x + chord}, down = {axis.y - chord, axis.y + chord};
    if (in.cameras.camera_model != CameraModel::kOrtho) {
      if (!(chord < sqrtf(2.f))) return in.dims.bounds();         // it is a half space or more
      const float vsin = chord * sqrtf(1.f - chord * chord / 4);  // of the half angle of the cone of hits
      if (in.cameras.camera_model == CameraModel::kPinhole) {
        across = slopes(axis.x, vsin), down = slopes(axis.y, vsin);
      } else {
        fisheye_bounds(vsin, across, down);
      }
    }
    const auto ends = [](Vec2<float> range, float focal, float principal) {
      return Vec2<float>{(focal > 0.f ? range.x : range.y) * focal + principal,
                         (focal > 0.f ? range.y : range.x) * focal + principal};
    };
    across = ends(across, camera.focal.x, camera.principal.x),
    down = ends(down, camera.focal.y, camera.principal.y);
    return unsorted_raster::pixels_within(in.dims, across.x, down.x, across.y, down.y);
  }

 private:
  // The least and the greatest x / z in the cone, as tan(φ ∓ β). Here φ is the axis's angle in the x, z
  // plane, and sin β is `vsin` over the axis's length in that plane.
  RK_HD Vec2<float> slopes(float x, float vsin) const {
    const float vcos = sqrtf(vmax(x * x + axis.z * axis.z - vsin * vsin, 0.f));
    const float low = axis.z * vcos + x * vsin, high = axis.z * vcos - x * vsin;
    return {vcos > 0.f && low > 0.f ? (x * vcos - axis.z * vsin) / low : -INFINITY,
            vcos > 0.f && high > 0.f ? (x * vcos + axis.z * vsin) / high : INFINITY};
  }

  // A fisheye stretches an arc by at most θ / sin θ, for the largest angle θ from its axis.
  RK_HD void fisheye_bounds(float cone_sine, Vec2<float>& across, Vec2<float>& down) const {
    const float aside = vmax(sqrtf(axis.x * axis.x + axis.y * axis.y), kOnAxis);
    const float angle = atan2f(aside, axis.z), half = asinf(vmin(cone_sine, 1.f));
    const float reach = half * (angle + half) / vmax(rk::vsin(angle + half), kOnAxis) + kOnAxis;
    const float x = axis.x * angle / aside, y = axis.y * angle / aside;
    across = {x - reach, x + reach};
    down = {y - reach, y + reach};
  }
};

// Stands for the ray of a pixel that has none. It hits nothing.
constexpr float kNowhere = 1e18f;

// Where there is no hit, `closeness` and `sag` are zero and the rest may be anything but `delta`.
template <class T>
struct Hit {
  Vec3<T> delta;
  T length, offset;  // |δ| and q / r
  T dip;             // 1 - s / T
  T height;          // h / r
  T closeness;
  T sag;  // z less the sphere's front

  RK_HD auto met() const { return closeness > 0.f; }

  RK_HD Hit(const Sphere& s, const Softness& softness, const Vec3<T>& ray)
      : delta(broadcast<T>(s.axis) - ray) {
    const T square = dot(delta, delta);
    length = vsqrt(square), offset = length * s.narrowness, dip = (.5f * softness.round) * square;
    closeness = square < s.dot_limit ? broadcast<T>(1.f) : vmax(1.f - offset, T{});
    height = vsqrt(vmax(1.f - offset * offset * (1.f - .5f * dip), T{}));
    sag = met() ? s.radius * (1.f - height - dip * s.narrowness) : T{};
  }

  // The exponent less `shift`. At a small γ the peak and the shift are large and close, so they go first.
  RK_HD T power(const Sphere& s, const Softness& softness, T shift) const {
    return (s.peak - shift) - (s.opacity * softness.rate) * sag;
  }
};

// A hit's power is at most 0, less rounding, once the pixel's shift is its largest exponent.
constexpr float kMinPower = -126.f, kMaxPower = 1.f;

template <class T>
RK_HD T exponential(T power) {
#ifdef __CUDA_ARCH__
  return vexp2(vmin(power, kMaxPower));
#else
  return vexp2(clamp(power, broadcast<T>(kMinPower), broadcast<T>(kMaxPower)));
#endif
}

// A running softmax: the sums are over 2^shift, which follows the largest exponent so far. Distances count
// from the front of the sphere that has it, to keep the digits of their differences.
template <class T, int C>
struct Blend {
  Vec3<T> ray;
  T shift, front, weight, distance, sums[C];

  RK_HD void add(const Sphere& s, const Softness& softness, const float* features) {
    const Hit<T> hit(s, softness, ray);
    const T exponent = hit.power(s, softness, T{});
    const auto leads = hit.met() && exponent > shift;
    const T raised = leads ? exponent : shift, moved = leads ? broadcast<T>(s.front) : front;
    const T kept = exponential(shift - raised);
    const T added = s.opacity * hit.closeness * exponential(hit.power(s, softness, raised));
    distance = (distance + weight * (front - moved)) * kept + added * ((s.front - moved) + hit.sag);
    shift = raised, front = moved, weight = weight * kept + added;
    for (int k = 0; k < C; ++k) sums[k] = sums[k] * kept + added * features[k];
  }

  // Adds the spheres that another blend of the same ray has.
  RK_HD void merge(const Blend& other) {
    const auto leads = other.shift > shift;
    const T raised = leads ? other.shift : shift, moved = leads ? other.front : front;
    const T kept = exponential(shift - raised), taken = exponential(other.shift - raised);
    distance = (distance + weight * (front - moved)) * kept +
               (other.distance + other.weight * (other.front - moved)) * taken;
    shift = raised, front = moved, weight = weight * kept + other.weight * taken;
    for (int k = 0; k < C; ++k) sums[k] = sums[k] * kept + other.sums[k] * taken;
  }
};

// The derivatives of one hit, from the gradient of its weight and the gradient that its z gets directly.
template <class T>
struct HitGradient {
  // The centre's is sideways δ + forwards axis, or + forwards z if the rays are parallel.
  T sideways, forwards;
  T radius, opacity;

  // `exponential` is the weight over o k. It and `grad_weight` are zero where there is no hit.
  RK_HD HitGradient(const Sphere& s, const Softness& softness, const Hit<T>& hit, T exponential,
                    T grad_weight, T grad_z) {
    constexpr float kMinHeight = 1e-3f;  // a dot's rim would have an infinite slope
    const T bare = grad_weight * exponential, scaled = bare * hit.closeness;
    const T exponent = kLn2 * hit.power(s, softness, T{});
    opacity = scaled * (1.f + exponent);
    grad_z -= scaled * (s.opacity * s.opacity * softness.rate * kLn2);

    const auto sloped = hit.met() && !(dot(hit.delta, hit.delta) < s.dot_limit) && hit.length > 0.f;
    const T grad_offset = bare * (-s.opacity / s.radius);  // of q, in fact
    const T by_k = sloped ? grad_offset / hit.length : T{};
    const T by_h = hit.met() && hit.height > 0.f ? grad_z / vmax(hit.height, broadcast<T>(kMinHeight)) : T{};
    radius = -(sloped ? grad_offset * hit.offset : T{}) - by_h;

    // From ∂q/∂c = (δ + dip axis) / |δ| and ∂z/∂c = ray + T (δ + dip ray) / h, with ray = axis - δ.
    const T dip = hit.met() ? hit.dip : T{}, by_z = by_h * s.narrowness;
    sideways = by_k + by_z * (1.f - dip) - softness.round * grad_z;
    forwards = dip * (by_k + by_z) + grad_z;
  }
};

}  // namespace rk::spheres
