// A patch of rays on the CPU, as traversal.h takes it. A box is tested against eight rays' samples at a time.
#pragma once

#include <algorithm>
#include <span>

#include "mvp/traversal.h"

namespace rk::mvp::cpu {

constexpr int kRays = Patches::kRays;

// A point of each ray, or its coordinates in a box.
using Places = Vec3SoA<kRays>;

class Packet {
 public:
  // ray_at(lane) gives each ray.
  template <class RayAt>
  void fill(const Tree& tree, int scene, RayAt ray_at) {
    tree_ = &tree, scene_ = scene;
    for (int k = 0; k < kRays; ++k) {
      rays[k] = ray_at(k), begins_[k] = rays[k].begin, ends_[k] = rays[k].end;
      origins_.set(k, rays[k].origin), strides_.set(k, rays[k].stride);
    }
  }

  void end(int ray) { ends_[ray] = 0; }

  unsigned alive(int step) const {
    return bits_where(
        [&](int k) { return load_ints(ends_ + k) > vmax(load_ints(begins_ + k), step - VInt{}); });
  }

  // The rays that have a sample at the step.
  unsigned open_at(int step) const {
    return bits_where([&](int k) { return load_ints(begins_ + k) <= step && step < load_ints(ends_ + k); });
  }

  // Those of the rays whose sample at the step is in the box, and where in it.
  unsigned inside(unsigned of, int step, const Pose& pose, Places& local) const {
    const float *a = pose.rows[0], *b = pose.rows[1], *c = pose.rows[2];
    unsigned found = 0;
    for (int k = 0; k < kRays; k += kLanes) {
      if (!uint8_t(of >> k)) continue;
      const Vec3<VFloat> r =
          origins_.lanes(k) + strides_.lanes(k) * broadcast(step) - broadcast<VFloat>({a[3], b[3], c[3]});
      const auto along = [&](int axis) { return r.x * a[axis] + r.y * b[axis] + r.z * c[axis]; };
      const VFloat x = along(0), y = along(1), z = along(2);
      store(local.x + k, x), store(local.y + k, y), store(local.z + k, z);
      found |= movemask(vmax(vmax(vabs(x), vabs(y)), vabs(z)) < 1.f) << k;
    }
    return found & of;
  }

  Span steps(unsigned of) const {
    Span all = {kMaxSteps, -1};
    for_each_bit(of, [&](int k) { all = {vmin(begins_[k], all.first), vmax(ends_[k] - 1, all.last)}; });
    return all;
  }

  Envelope envelope(unsigned of, int step) const {
    Envelope all = Envelope::none();
    for_each_bit(of, [&](int k) { all.add(Envelope::of(rays[k], step)); });
    return all;
  }

  bool gather(const Beam& beam, const Window& window, List& list, Tally& tally) const {
    int stack[kMaxLevels * kFan] = {0};
    for (int depth = beam.meets(tree_->bounds(scene_, 0)); depth > 0;) {
      const int node = stack[--depth];
      for (int k = 0; k < kFan; ++k) {
        if (!tree_->is_bottom(node)) {
          const int child = tree_->child_node(node, k);
          if (child >= 0 && beam.meets(tree_->bounds(scene_, child))) stack[depth++] = child;
        } else if (const int box = tree_->child_box(scene_, node, k); window.takes(box)) {
          const Axes axes(tree_->poses[box]);
          const Candidate candidate = beam.steps_in(box, axes);
          if (!candidate.present()) continue;
          if (tally.size == List::kRoom) return false;
          list.items[tally.size++] = candidate;
          if (beam.dwarfs(candidate, axes, window.rays))
            ++tally.dwarfed, tally.idle_steps += candidate.steps();
        }
      }
    }
    return true;
  }

  // A long candidate with only the steps that some ray may have in it.
  void tighten(Candidate& candidate, unsigned of) const {
    if (candidate.last - candidate.first < List::kLong) return;
    const Axes axes(tree_->poses[candidate.box]);
    Span all = {kMaxSteps, -1};
    for_each_bit(of, [&](int k) {
      const Candidate own = steps_of(rays[k], candidate, axes);
      if (own.present()) all = {vmin(own.first, all.first), vmax(own.last, all.last)};
    });
    candidate.first = all.first, candidate.last = all.last;
  }

  Ray rays[kRays];

 private:
  static VInt load_ints(const int* from) {
    VInt value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  template <class Test>
  static unsigned bits_where(Test test) {
    unsigned bits = 0;
    for (int k = 0; k < kRays; k += kLanes) bits |= movemask(test(k)) << k;
    return bits;
  }

  const Tree* tree_;
  int scene_, begins_[kRays], ends_[kRays];
  Places origins_, strides_;
};

}  // namespace rk::mvp::cpu
