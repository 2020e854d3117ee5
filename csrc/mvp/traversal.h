// How a patch of rays goes through its scene: in windows, each with a list of the boxes that it may meet.
//
// A window is a range of steps. If the list cannot hold its boxes, it is shortened; and if it is one step
// long, it takes a range of the boxes. So the list's length is no limit. If boxes far smaller than the beam
// fill the list, or would take many steps, the rays have little in common, and go on one at a time.
//
// A device's Packet has the rays, and offers:
//   alive(step)                        a bit for each ray that has samples from that step on
//   steps(rays)                        the first and the last step of any of those rays
//   envelope(rays, step)
//   gather(beam, window, list, tally)  fills the list, and returns false as soon as that is too short
#pragma once

#include "mvp/beam.h"

namespace rk::mvp {

struct Window {
  unsigned rays;
  int begin, end;          // steps
  int first_box, end_box;  // counted through the batch

  RK_HD bool takes(int box) const { return first_box <= box && box < end_box; }
};

struct List {
  static constexpr int kRoom = 128;
  // For a candidate of more steps than this, it pays to ask each ray for its own.
  static constexpr int kLong = 12;

  Candidate items[kRoom];
};

// What `gather` has put in a list.
struct Tally {
  int size = 0, dwarfed = 0;
  float idle_steps = 0.f;  // those of the dwarfed candidates
};

class Sweep {
 public:
  Sweep() = default;
  RK_HD Sweep(const Tree& tree, int scene)
      : first_box_(scene * tree.count), boxes_(tree.count), width_(boxes_) {}

  // Lists the next window that has any boxes. Returns how many, or 0 at the end.
  template <class Packet>
  RK_HD int next(Packet& packet, List& list, Window& window) {
    while (open(packet, window)) {
      Tally tally;
      const Beam beam(packet.envelope(window.rays, window.begin), window.begin, window.end);
      const bool fits = packet.gather(beam, window, list, tally);
      if (should_part(window, tally, fits)) {
        waiting_ = window.rays, rays_ = 0, parted_at_ = step_;
      } else if (!fits) {
        narrow(window, list, tally);
      } else {
        pass(window, tally);
        if (tally.size) return tally.size;
      }
    }
    return 0;
  }

 private:
  template <class Packet>
  RK_HD bool open(const Packet& packet, Window& window) {
    while (!(window.rays = rays_ & packet.alive(step_))) {
      if (!waiting_) return false;
      rays_ = waiting_ & -waiting_, waiting_ -= rays_;
      step_ = parted_at_, skipped_ = 0, length_ = kMaxSteps, width_ = boxes_;
    }
    const Span steps = packet.steps(window.rays);
    if (steps.first > step_) step_ = steps.first, skipped_ = 0;
    window.begin = step_, window.end = step_ + vmin(steps.last + 1 - step_, length_);
    window.first_box = first_box_ + skipped_, window.end_box = first_box_ + vmin(skipped_ + width_, boxes_);
    return true;
  }

  RK_HD bool should_part(const Window& window, const Tally& tally, bool fits) const {
    constexpr float kWalk = 64.f;  // about what a ray's own walk of the tree costs, in steps of one box
    const int rays = count_bits(window.rays);
    if (rays == 1 || skipped_ > 0) return false;
    return tally.idle_steps > kWalk * rays || (!fits && 2 * tally.dwarfed > tally.size);
  }

  RK_HD void narrow(const Window& window, const List& list, const Tally& tally) {
    if (window.end - window.begin > 1) {
      int earliest = window.end, latest = window.begin;
      for (int k = 0; k < tally.size; ++k) {
        earliest = vmin(list.items[k].first, earliest), latest = vmax(list.items[k].first, latest);
      }
      length_ = vmax(earliest - window.begin + (latest - earliest + 1) / 2, 1);
    } else {
      length_ = 1, width_ = (window.end_box - window.first_box + 1) / 2;
    }
  }

  RK_HD void pass(const Window& window, const Tally& tally) {
    skipped_ = window.end_box - first_box_;
    if (skipped_ == boxes_) skipped_ = 0, step_ = window.end;
    if (2 * tally.size > List::kRoom) return;
    if (width_ < boxes_) {
      width_ *= 2;
    } else if (skipped_ == 0) {
      length_ = 2 * vmin(length_, kMaxSteps / 2);
    }
  }

  int first_box_, boxes_;
  int step_ = 0, length_ = kMaxSteps;  // of the next window
  int skipped_ = 0, width_;            // and its boxes
  unsigned rays_ = ~0u, waiting_ = 0;
  int parted_at_ = 0;  // where the waiting rays go on from
};

}  // namespace rk::mvp
