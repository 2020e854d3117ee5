// Beam tracing: a beam bounds the samples of several rays, and finds the steps at which any of them may be
// inside a BVH node or a primitive.
#pragma once

#include "mvp/bvh.h"
#include "mvp/ray_gen.h"

namespace rk::mvp {

// Per-axis bounds on some rays' positions at one step, and on their deltas.
struct RayBounds {
  Float4 low, high, min_delta, max_delta;

  RK_HD static RayBounds none() {
    return {broadcast4(INFINITY), broadcast4(-INFINITY), broadcast4(INFINITY), broadcast4(-INFINITY)};
  }

  // One ray's bounds from `step` on, padded by more than rounding can move a sample.
  RK_HD static RayBounds from_ray(const Ray& ray, int step) {
    constexpr float kRounding = 5e-7f;
    const Float4 position = to_float4(ray.at(step)), delta = to_float4(ray.delta);
    const float slack = kRounding * sum_xyz(vabs(position) + vabs(to_float4(ray.origin)));
    const float drift = 2 * kRounding * sum_xyz(vabs(delta));
    return {position - slack, position + slack, delta - drift, delta + drift};
  }

  RK_HD void add(const RayBounds& other) {
    low = vmin(low, other.low), min_delta = vmin(min_delta, other.min_delta);
    high = vmax(high, other.high), max_delta = vmax(max_delta, other.max_delta);
  }
};

RK_HD int popcount(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// A primitive, and the steps from `first` to `last` at which it may hold a sample.
struct Candidate {
  int primitive, first, last;

  RK_HD bool valid() const { return first <= last; }
  RK_HD int num_steps() const { return last + 1 - first; }

  // Whether the range includes `step`. Also lowers `until` to the next step at which the answer changes.
  RK_HD bool covers(int step, int& until) const {
    if (step <= last) until = vmin(first > step ? first : last + 1, until);
    return first <= step && step <= last;
  }
};

// A conservative bound on a packet's samples: at s steps past `begin`, they are within radius + s spread of
// center + s delta, along each axis.
class Beam {
 public:
  RK_HD Beam(const RayBounds& rays, int begin, int end)
      : center_((rays.low + rays.high) * 0.5f),
        radius_((rays.high - rays.low) * 0.5f),
        delta_((rays.min_delta + rays.max_delta) * 0.5f),
        spread_((rays.max_delta - rays.min_delta) * 0.5f),
        begin_(begin),
        end_(end) {}

  RK_HD bool intersects(const NodeBounds& bounds) const {
    return slab_test(-1, center_ - load_float4(bounds.center), delta_, radius_ + load_float4(bounds.half),
                     spread_)
        .valid();
  }

  RK_HD Candidate intersect(int primitive, const LocalTransform& transform) const {
    constexpr float kPaddedHalfSize = 1.00001f;
    return slab_test(primitive, transform.local_point(xyz(center_)), transform.local_vector(xyz(delta_)),
                     transform.local_extent(radius_) + kPaddedHalfSize, transform.local_extent(spread_));
  }

  // Whether the beam is so much wider than the primitive that these rays will seldom have a sample in it.
  RK_HD bool is_much_wider(const Candidate& candidate, const LocalTransform& transform, unsigned rays) const {
    constexpr float kMaxStepsPerSample = 4.f;
    const Float4 ratio = transform.local_extent(radius_ + spread_ * float(candidate.last - begin_)) + 1.f;
    return ratio[0] * ratio[1] * ratio[2] > kMaxStepsPerSample * popcount(rays);
  }

 private:
  // The steps s with |position + s rate| <= extent + s growth on all three axes: two half-lines each.
  RK_HD Candidate slab_test(int primitive, Float4 position, Float4 rate, Float4 extent, Float4 growth) const {
    Float4 enter = {}, leave = broadcast4(float(kMaxSteps));
    const auto clip = [&](Float4 gap, Float4 speed) {
      const Float4 epsilon = broadcast4(1e-30f),
                   crossing = gap * (1.f / select_less(vabs(speed), epsilon, epsilon, speed));
      const Float4 minus_epsilon = broadcast4(-1e-30f);
      enter = select_less(minus_epsilon, speed, enter, vmax(crossing, enter));
      leave = select_less(minus_epsilon, speed, vmin(crossing, leave), leave);
    };
    clip(extent - position, rate - growth), clip(extent + position, rate * -1.f - growth);
    const float first = ceilf(vmax(vmax(enter[0], enter[1]), enter[2]));
    const float last = floorf(vmin(vmin(leave[0], leave[1]), leave[2]));
    if (!(first <= last && is_finite(sum_xyz(position)))) return {primitive, 0, -1};
    return {primitive, begin_ + int(first), vmin(begin_ + int(last), end_ - 1)};
  }

  Float4 center_, radius_, delta_, spread_;
  int begin_, end_;
};

// Narrows a candidate to the steps at which one ray may be inside the primitive.
RK_HD Candidate intersect_ray(const Ray& ray, const Candidate& candidate, const LocalTransform& transform) {
  const int begin = vmax(candidate.first, ray.begin), end = vmin(candidate.last + 1, ray.end);
  return Beam(RayBounds::from_ray(ray, begin), begin, end).intersect(candidate.primitive, transform);
}

}  // namespace rk::mvp
