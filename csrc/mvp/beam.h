// A beam holds the samples of several rays, and finds the steps at which any of them may be in a box.
#pragma once

#include "mvp/bvh.h"
#include "mvp/ray_gen.h"

namespace rk::mvp {

// The least and the greatest, along each axis, of some rays' places at one step, and of their strides.
struct Envelope {
  Float4 low, high, least_stride, most_stride;

  RK_HD static Envelope none() {
    return {broadcast4(INFINITY), broadcast4(-INFINITY), broadcast4(INFINITY), broadcast4(-INFINITY)};
  }

  // Wider by more than rounding can move a sample, from that step on.
  RK_HD static Envelope of(const Ray& ray, int step) {
    constexpr float kRounding = 5e-7f;
    const Float4 place = to_float4(ray.at(step)), stride = to_float4(ray.stride);
    const float slack = kRounding * sum_xyz(vabs(place) + vabs(to_float4(ray.origin)));
    const float drift = 2 * kRounding * sum_xyz(vabs(stride));
    return {place - slack, place + slack, stride - drift, stride + drift};
  }

  RK_HD void add(const Envelope& other) {
    low = vmin(low, other.low), least_stride = vmin(least_stride, other.least_stride);
    high = vmax(high, other.high), most_stride = vmax(most_stride, other.most_stride);
  }
};

RK_HD int count_bits(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// A box, and the steps from `first` to `last` at which it may hold a sample.
struct Candidate {
  int box, first, last;

  RK_HD bool present() const { return first <= last; }
  RK_HD int steps() const { return last + 1 - first; }

  // Also lowers `until` to the next step at which the answer changes.
  RK_HD bool covers(int step, int& until) const {
    if (step <= last) until = vmin(first > step ? first : last + 1, until);
    return first <= step && step <= last;
  }
};

// At s steps past `begin`, the samples are within radius + s spread of centre + s stride, along each axis.
class Beam {
 public:
  RK_HD Beam(const Envelope& rays, int begin, int end)
      : center_((rays.low + rays.high) * 0.5f),
        radius_((rays.high - rays.low) * 0.5f),
        stride_((rays.least_stride + rays.most_stride) * 0.5f),
        spread_((rays.most_stride - rays.least_stride) * 0.5f),
        begin_(begin),
        end_(end) {}

  RK_HD bool meets(const Bounds& bounds) const {
    return steps_within(-1, center_ - load_float4(bounds.center), stride_, radius_ + load_float4(bounds.half),
                        spread_)
        .present();
  }

  RK_HD Candidate steps_in(int box, const Axes& axes) const {
    constexpr float kPastFace = 1.00001f;
    return steps_within(box, axes.local_point(xyz(center_)), axes.local_vector(xyz(stride_)),
                        axes.local_reach(radius_) + kPastFace, axes.local_reach(spread_));
  }

  // Whether the beam is so much wider than the box that it will seldom have a sample of any of these rays.
  RK_HD bool dwarfs(const Candidate& candidate, const Axes& axes, unsigned rays) const {
    constexpr float kStepsToASample = 4.f;
    const Float4 ratio = axes.local_reach(radius_ + spread_ * float(candidate.last - begin_)) + 1.f;
    return ratio[0] * ratio[1] * ratio[2] > kStepsToASample * count_bits(rays);
  }

 private:
  // Where |place + s rate| <= reach + s growth on all three axes. That is two half-lines of s for each.
  RK_HD Candidate steps_within(int box, Float4 place, Float4 rate, Float4 reach, Float4 growth) const {
    Float4 enter = {}, leave = broadcast4(float(kMaxSteps));
    const auto keep = [&](Float4 room, Float4 closing) {
      const Float4 least = broadcast4(1e-30f),
                   when = room * (1.f / select_less(vabs(closing), least, least, closing));
      const Float4 opening = broadcast4(-1e-30f);
      enter = select_less(opening, closing, enter, vmax(when, enter));
      leave = select_less(opening, closing, vmin(when, leave), leave);
    };
    keep(reach - place, rate - growth), keep(reach + place, rate * -1.f - growth);
    const float first = ceilf(vmax(vmax(enter[0], enter[1]), enter[2]));
    const float last = floorf(vmin(vmin(leave[0], leave[1]), leave[2]));
    if (!(first <= last && is_finite(sum_xyz(place)))) return {box, 0, -1};
    return {box, begin_ + int(first), vmin(begin_ + int(last), end_ - 1)};
  }

  Float4 center_, radius_, stride_, spread_;
  int begin_, end_;
};

// Those of a candidate's steps that one ray may have in the box.
RK_HD Candidate steps_of(const Ray& ray, const Candidate& candidate, const Axes& axes) {
  const int begin = vmax(candidate.first, ray.begin), end = vmin(candidate.last + 1, ray.end);
  return Beam(Envelope::of(ray, begin), begin, end).steps_in(candidate.box, axes);
}

}  // namespace rk::mvp
