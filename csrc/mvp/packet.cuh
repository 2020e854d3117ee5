// The CUDA ray packet of traversal.h: a warp whose lanes are the rays. During BVH traversal the lanes are
// instead the children of four nodes. Every lane calls every function.
#pragma once

#include "core/launch.cuh"
#include "mvp/traversal.h"

namespace rk::mvp::cuda {

static_assert(RayPatches::kRays == kWarpSize);

// Small blocks, since some patches take far longer than their neighbours.
constexpr int kWarpsPerBlock = 2, kMarchBlockSize = kWarpsPerBlock * kWarpSize;

// The lanes that share one ray. With few rays, the one that has the most samples would set the kernel's time.
// So several lanes then take a ray's samples in turn, and a warp has a part of a patch.
template <int Size>
struct RayLanes {
  static constexpr int kSize = Size;

  static int blocks(const RayPatches& patches) { return ceil_div(patches.count() * kSize, kWarpsPerBlock); }

  __device__ static int patch() { return warp() / kSize; }
  __device__ static int ray_in_patch() { return (warp() % kSize * kWarpSize + lane_id()) / kSize; }
  __device__ static int sublane() { return lane_id() % kSize; }
  __device__ static float shuffle(int source, float value) {
    return kSize > 1 ? __shfl_sync(kFullMask, value, source, kSize) : value;
  }
  // Whether this lane's ray is in a set, in which each ray has the bit of its first lane.
  __device__ static bool is_member(unsigned rays) { return rays >> (lane_id() - sublane()) & 1; }

 private:
  __device__ static int warp() { return blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarpSize; }
};

// Calls body(RayLanes<N>()). More lanes suit longer runs of samples in one primitive, but repeat more of the
// BVH traversal.
template <class Body>
void with_ray_lanes(const RaySource& ray_source, Body body) {
  constexpr int kFewRays = 1 << 19, kLanesForFew = 4;
  ray_source.num_rays() <= kFewRays ? body(RayLanes<kLanesForFew>()) : body(RayLanes<1>());
}

// One warp's shared memory.
struct SharedStorage {
  CandidateList list;
  int ints[kMaxBvhDepth * kWarpSize];  // the traversal stack; afterwards, free for the caller
};

template <class Lanes>
class Packet {
 public:
  __device__ Packet(const Bvh& bvh, int scene, const Ray& ray, SharedStorage& storage)
      : ray(ray), bvh_(bvh), scene_(scene), stack_(storage.ints) {}

  __device__ unsigned active_rays(int step) const {
    return warp_ballot(Lanes::sublane() == 0 && ray.end > max(ray.begin, step));
  }

  __device__ Span step_range(unsigned rays) const {
    return {warp_min(Lanes::is_member(rays) ? ray.begin : kMaxSteps),
            warp_max(Lanes::is_member(rays) ? ray.end - 1 : -1)};
  }

  __device__ RayBounds ray_bounds(unsigned rays, int step) const {
    RayBounds bounds = RayBounds::none();
    if (Lanes::is_member(rays)) bounds = RayBounds::from_ray(ray, step);
    for (int stride = kWarpSize / 2; stride >= Lanes::kSize; stride /= 2) {
      const auto exchange = [&](Float4 value) {
        return generate_float4(
            [&](int k) { return k < 3 ? __shfl_xor_sync(kFullMask, value[k], stride) : 0.f; });
      };
      bounds.add({exchange(bounds.low), exchange(bounds.high), exchange(bounds.min_delta),
                  exchange(bounds.max_delta)});
    }
    return bounds;
  }

  __device__ bool find_candidates(const Beam& beam, const Window& window, CandidateList& list,
                                  ListStats& stats) const {
    __syncwarp();  // the last window has been read
    if (lane_id() == 0) stack_[0] = 0;
    bool fits = true;
    for (int depth = 1; depth > 0 && fits;) {
      __syncwarp();
      const int slot = depth - 1 - lane_id() / kBvhWidth, node = slot >= 0 ? stack_[slot] : -1;
      depth = max(depth - kWarpSize / kBvhWidth, 0);
      __syncwarp();
      const int child = intersected_child(beam, node);
      const unsigned pushing = warp_ballot(child >= 0);
      // The deepest stay on top, so that the stack gains less than a warp's worth on each level.
      if (child >= 0) stack_[depth + __popc(pushing & ~lanemask_lt()) - 1] = child;
      depth += __popc(pushing);
      if (__any_sync(kFullMask, bvh_.is_leaf(node)))
        fits = append_candidates(beam, window, node, list, stats);
    }
    __syncwarp();
    return fits;
  }

  // Narrows a candidate to the steps at which this lane's ray may be inside it.
  __device__ Candidate intersect_own_ray(const Candidate& candidate, unsigned rays) const {
    Candidate own = intersect_ray(ray, candidate, LocalTransform(bvh_.poses[candidate.primitive]));
    if (!Lanes::is_member(rays) || !own.valid()) own.first = kMaxSteps, own.last = -1;
    return own;
  }

  Ray ray;

 private:
  __device__ int intersected_child(const Beam& beam, int node) const {
    if (node < 0 || bvh_.is_leaf(node)) return -1;
    const int child = bvh_.child_node(node, lane_id() % kBvhWidth);
    return child >= 0 && beam.intersects(bvh_.bounds(scene_, child)) ? child : -1;
  }

  __device__ bool append_candidates(const Beam& beam, const Window& window, int node, CandidateList& list,
                                    ListStats& stats) const {
    const int primitive = bvh_.is_leaf(node) ? bvh_.child_primitive(scene_, node, lane_id() % kBvhWidth) : -1;
    Candidate candidate = {primitive, 0, -1};
    bool undersized = false;
    if (window.includes(primitive)) {
      const LocalTransform transform(bvh_.poses[primitive]);
      candidate = beam.intersect(primitive, transform);
      undersized = candidate.valid() && beam.is_much_wider(candidate, transform, window.rays);
    }
    const unsigned appending = warp_ballot(candidate.valid());
    if (stats.size + __popc(appending) > CandidateList::kCapacity) return false;
    if (candidate.valid()) list.entries[stats.size + __popc(appending & lanemask_lt())] = candidate;
    stats.size += __popc(appending);
    if (const unsigned undersized_lanes = warp_ballot(undersized)) {
      stats.undersized += __popc(undersized_lanes);
      stats.wasted_steps += warp_sum(undersized ? float(candidate.num_steps()) : 0.f);
    }
    return true;
  }

  const Bvh& bvh_;
  int scene_;
  int* stack_;
};

}  // namespace rk::mvp::cuda
