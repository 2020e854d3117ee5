// Packet traversal of the BVH: a patch of rays advances in windows, each with a list of candidate primitives.
//
// A window is a range of steps. If the list cannot hold its candidates, it is shortened; and if it is one
// step long, it is limited to a range of the primitives. So the list's capacity caps nothing. If primitives
// far smaller than the beam fill the list, or would cost many steps, the rays are incoherent, and the packet
// splits into single rays.
//
// A backend's Packet (packet.cuh, packet_cpu.h) holds the rays, and offers:
//   active_rays(step)       a bit for each ray that has samples from that step on
//   step_range(rays)        the first and the last step of any of those rays
//   ray_bounds(rays, step)  their RayBounds
//   find_candidates(beam, window, list, stats)
//                           fills the list, and returns false as soon as it overflows
#pragma once

#include "mvp/beam.h"

namespace rk::mvp {

struct CandidateList {
  static constexpr int kCapacity = 128;
  // A candidate that spans more steps than this is worth intersecting with each ray on its own.
  static constexpr int kMinStepsToTighten = 12;

  Candidate entries[kCapacity];
};

// The rays, steps and primitives that one candidate list covers.
struct Window {
  unsigned rays;                       // a bit for each
  int begin, end;                      // steps
  int first_primitive, end_primitive;  // indexed across the batch

  RK_HD bool includes(int primitive) const {
    return first_primitive <= primitive && primitive < end_primitive;
  }

  // Whether testing each of its primitives is quicker than the BVH, which knows nothing of their range. The
  // range was cut until its candidates fit a list, so the BVH would reach about capacity × scene_count /
  // range.
  RK_HD bool has_few_primitives(int scene_count) const {
    const int64_t range = end_primitive - first_primitive;
    return range < scene_count && range * range <= int64_t(CandidateList::kCapacity) * scene_count;
  }
};

// Statistics of a candidate list, from `find_candidates`.
struct ListStats {
  int size = 0, undersized = 0;  // an undersized candidate is one that the beam is much wider than
  float wasted_steps = 0.f;      // those of the undersized candidates
};

// A packet's progress through its scene, window by window.
class Traversal {
 public:
  Traversal() = default;
  RK_HD Traversal(const Bvh& bvh, int scene)
      : first_primitive_(scene * bvh.count),
        num_primitives_(bvh.count),
        step_(0),
        max_steps_(kMaxSteps),
        skipped_(0),
        max_primitives_(num_primitives_),
        rays_(~0u),
        waiting_(0),
        split_step_(0) {}

  // Fills the list for the next window that has any candidates. Returns how many, or 0 at the end.
  template <class Packet>
  RK_HD int next(Packet& packet, CandidateList& list, Window& window) {
    while (open_window(packet, window)) {
      ListStats stats;
      const Beam beam(packet.ray_bounds(window.rays, window.begin), window.begin, window.end);
      const bool fits = packet.find_candidates(beam, window, list, stats);
      if (should_split(window, stats, fits)) {
        waiting_ = window.rays, rays_ = 0, split_step_ = step_;
      } else if (!fits) {
        shrink(window, list, stats);
      } else {
        advance(window, stats);
        if (stats.size) return stats.size;
      }
    }
    return 0;
  }

  // Hands the rest of the traversal to a packet of some of the rays. `convert` maps a set of rays to its bits
  // there.
  template <class Convert>
  RK_HD void convert_rays(Convert convert) {
    rays_ = convert(rays_), waiting_ = convert(waiting_);
  }

 private:
  template <class Packet>
  RK_HD bool open_window(const Packet& packet, Window& window) {
    while (!(window.rays = rays_ & packet.active_rays(step_))) {
      if (!waiting_) return false;
      rays_ = waiting_ & -waiting_, waiting_ -= rays_;
      step_ = split_step_, skipped_ = 0, max_steps_ = kMaxSteps, max_primitives_ = num_primitives_;
    }
    const Span steps = packet.step_range(window.rays);
    if (steps.first > step_) step_ = steps.first, skipped_ = 0;
    window.begin = step_, window.end = step_ + vmin(steps.last + 1 - step_, max_steps_);
    window.first_primitive = first_primitive_ + skipped_;
    window.end_primitive = first_primitive_ + vmin(skipped_ + max_primitives_, num_primitives_);
    return true;
  }

  RK_HD bool should_split(const Window& window, const ListStats& stats, bool fits) const {
    // Roughly the cost of one ray's own BVH traversal, in steps through one primitive.
    constexpr float kTraversalCost = 64.f;
    const int num_rays = popcount(window.rays);
    if (num_rays == 1 || skipped_ > 0) return false;
    return stats.wasted_steps > kTraversalCost * num_rays || (!fits && 2 * stats.undersized > stats.size);
  }

  // After an overflow, shortens the window or, if it is one step long, halves its range of primitives.
  RK_HD void shrink(const Window& window, const CandidateList& list, const ListStats& stats) {
    if (window.end - window.begin > 1) {
      int earliest = window.end, latest = window.begin;
      for (int k = 0; k < stats.size; ++k) {
        earliest = vmin(list.entries[k].first, earliest), latest = vmax(list.entries[k].first, latest);
      }
      max_steps_ = vmax(earliest - window.begin + (latest - earliest + 1) / 2, 1);
    } else {
      max_steps_ = 1, max_primitives_ = (window.end_primitive - window.first_primitive + 1) / 2;
    }
  }

  // Moves past the window. The next may be twice as large if this one's list was at most half full.
  RK_HD void advance(const Window& window, const ListStats& stats) {
    skipped_ = window.end_primitive - first_primitive_;
    if (skipped_ == num_primitives_) skipped_ = 0, step_ = window.end;
    if (2 * stats.size > CandidateList::kCapacity) return;
    if (max_primitives_ < num_primitives_) {
      max_primitives_ *= 2;
    } else if (skipped_ == 0) {
      max_steps_ = 2 * vmin(max_steps_, kMaxSteps / 2);
    }
  }

  int first_primitive_, num_primitives_;
  int step_, max_steps_;          // the next window's steps
  int skipped_, max_primitives_;  // and its primitives
  unsigned rays_, waiting_;       // the rays in progress, and those still to go singly after a split
  int split_step_;                // where the waiting rays resume
};

}  // namespace rk::mvp
