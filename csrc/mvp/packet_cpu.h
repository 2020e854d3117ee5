// The CPU ray packet of traversal.h. A primitive is tested against eight rays' samples at a time, in SIMD.
#pragma once

#include <algorithm>
#include <span>

#include "mvp/traversal.h"

namespace rk::mvp::cpu {

constexpr int kRays = RayPatches::kRays;

// One point for each ray, in world or local coordinates.
using PacketPoints = Vec3SoA<kRays>;

class Packet {
 public:
  // Loads the packet; ray_at(lane) gives each ray.
  template <class RayAt>
  void fill(const Bvh& bvh, int scene, RayAt ray_at) {
    bvh_ = &bvh, scene_ = scene;
    for (int k = 0; k < kRays; ++k) {
      rays[k] = ray_at(k), begins_[k] = rays[k].begin, ends_[k] = rays[k].end;
      origins_.set(k, rays[k].origin), deltas_.set(k, rays[k].delta);
    }
  }

  void terminate(int ray) { ends_[ray] = 0; }

  unsigned active_rays(int step) const {
    return mask_where(
        [&](int k) { return load_ints(ends_ + k) > vmax(load_ints(begins_ + k), step - VInt{}); });
  }

  // The rays that have a sample at the step.
  unsigned sampling_at(int step) const {
    return mask_where([&](int k) { return load_ints(begins_ + k) <= step && step < load_ints(ends_ + k); });
  }

  // Returns the rays of `mask` whose sample at the step is inside the primitive, and writes `local`.
  unsigned inside(unsigned mask, int step, const Pose& pose, PacketPoints& local) const {
    const float *a = pose.rows[0], *b = pose.rows[1], *c = pose.rows[2];
    unsigned found = 0;
    for (int k = 0; k < kRays; k += kLanes) {
      if (!uint8_t(mask >> k)) continue;
      const Vec3<VFloat> r =
          origins_.lanes(k) + deltas_.lanes(k) * broadcast(step) - broadcast<VFloat>({a[3], b[3], c[3]});
      const auto coordinate = [&](int axis) { return r.x * a[axis] + r.y * b[axis] + r.z * c[axis]; };
      const VFloat x = coordinate(0), y = coordinate(1), z = coordinate(2);
      store(local.x + k, x), store(local.y + k, y), store(local.z + k, z);
      found |= movemask(vmax(vmax(vabs(x), vabs(y)), vabs(z)) < 1.f) << k;
    }
    return found & mask;
  }

  Span step_range(unsigned mask) const {
    Span range = {kMaxSteps, -1};
    for_each_bit(mask,
                 [&](int k) { range = {vmin(begins_[k], range.first), vmax(ends_[k] - 1, range.last)}; });
    return range;
  }

  RayBounds ray_bounds(unsigned mask, int step) const {
    RayBounds bounds = RayBounds::none();
    for_each_bit(mask, [&](int k) { bounds.add(RayBounds::from_ray(rays[k], step)); });
    return bounds;
  }

  bool find_candidates(const Beam& beam, const Window& window, CandidateList& list, ListStats& stats) const {
    const auto append = [&](int primitive) {
      const LocalTransform transform(bvh_->poses[primitive]);
      const Candidate candidate = beam.intersect(primitive, transform);
      if (!candidate.valid()) return true;
      if (stats.size == CandidateList::kCapacity) return false;
      list.entries[stats.size++] = candidate;
      if (beam.is_much_wider(candidate, transform, window.rays))
        ++stats.undersized, stats.wasted_steps += candidate.num_steps();
      return true;
    };
    if (window.has_few_primitives(bvh_->count)) {
      for (int primitive = window.first_primitive; primitive < window.end_primitive; ++primitive) {
        if (!append(primitive)) return false;
      }
      return true;
    }
    int stack[kMaxBvhDepth * kBvhWidth] = {0};
    for (int depth = beam.intersects(bvh_->bounds(scene_, 0)); depth > 0;) {
      const int node = stack[--depth];
      for (int k = 0; k < kBvhWidth; ++k) {
        if (!bvh_->is_leaf(node)) {
          const int child = bvh_->child_node(node, k);
          if (child >= 0 && beam.intersects(bvh_->bounds(scene_, child))) stack[depth++] = child;
        } else if (const int primitive = bvh_->child_primitive(scene_, node, k); window.includes(primitive)) {
          if (!append(primitive)) return false;
        }
      }
    }
    return true;
  }

  // Narrows a long candidate to the steps at which some ray of `mask` may be inside it.
  void tighten(Candidate& candidate, unsigned mask) const {
    if (candidate.last - candidate.first < CandidateList::kMinStepsToTighten) return;
    const LocalTransform transform(bvh_->poses[candidate.primitive]);
    Span range = {kMaxSteps, -1};
    for_each_bit(mask, [&](int k) {
      const Candidate own = intersect_ray(rays[k], candidate, transform);
      if (own.valid()) range = {vmin(own.first, range.first), vmax(own.last, range.last)};
    });
    candidate.first = range.first, candidate.last = range.last;
  }

  Ray rays[kRays];

 private:
  static VInt load_ints(const int* from) {
    VInt value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  template <class Test>
  static unsigned mask_where(Test test) {
    unsigned bits = 0;
    for (int k = 0; k < kRays; k += kLanes) bits |= movemask(test(k)) << k;
    return bits;
  }

  const Bvh* bvh_;
  int scene_, begins_[kRays], ends_[kRays];
  PacketPoints origins_, deltas_;
};

}  // namespace rk::mvp::cpu
