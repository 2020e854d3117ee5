// Ray marching on the GPU. A warp takes its patch through each window step by step, and through a step's
// candidates by primitive index. So every ray gets its samples in their exact order.
#pragma once

#include "mvp/medium.h"
#include "mvp/overloaded_packets.cuh"

namespace rk::mvp::cuda {

static_assert(sizeof(SharedStorage::ints) >= CandidateList::kCapacity * sizeof(int));

// Sorts the candidates by primitive index, with a rank sort.
__device__ inline void sort_by_primitive(CandidateList& list, int size) {
  constexpr int kPerLane = CandidateList::kCapacity / kWarpSize;
  Candidate own[kPerLane];
  int ranks[kPerLane] = {};
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) own[k] = list.entries[min(k * kWarpSize + lane_id(), size - 1)];
  for (int other = 0; other < size; ++other) {
    const int primitive = list.entries[other].primitive;
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) ranks[k] += primitive < own[k].primitive;
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) {
    if (k * kWarpSize + lane_id() < size) list.entries[ranks[k]] = own[k];
  }
  __syncwarp();
}

// Narrows the long candidates to the steps at which some ray may be inside them.
template <class Packet>
__device__ void tighten(const Packet& packet, unsigned rays, CandidateList& list, int size) {
  for (int base = 0; base < size; base += kWarpSize) {
    const int slot = base + lane_id();
    const bool is_long = slot < size && list.entries[slot].last - list.entries[slot].first >=
                                            CandidateList::kMinStepsToTighten;
    for (unsigned remaining = warp_ballot(is_long); remaining; remaining &= remaining - 1) {
      Candidate& candidate = list.entries[base + first_lane(remaining)];
      const Candidate own = packet.intersect_own_ray(candidate, rays);
      const int first = warp_min(own.first), last = warp_max(own.last);
      __syncwarp();
      if (lane_id() == 0) candidate.first = first, candidate.last = last;
    }
  }
  __syncwarp();
}

// Writes the primitives whose range includes the step to `primitives`, and returns how many. Lowers `until`
// to the step at which that set changes.
__device__ inline int select_covering(const CandidateList& list, int size, int step, int* primitives,
                                      int& until) {
  int count = 0;
  __syncwarp();  // the last ones have been read
  for (int base = 0; base < size; base += kWarpSize) {
    const Candidate candidate = list.entries[min(base + lane_id(), size - 1)];
    const bool covers = base + lane_id() < size && candidate.covers(step, until);
    const unsigned covering = warp_ballot(covers);
    if (covers) primitives[count + __popc(covering & lanemask_lt())] = candidate.primitive;
    count += __popc(covering);
  }
  until = warp_min(until);
  __syncwarp();
  return count;
}

// A lane's next sample: a step, and a slot among the primitives that may cover it.
struct SampleCursor {
  int step, slot;

  __device__ void skip(int samples, int count, int stride) {
    for (slot += samples; slot >= count; slot -= count) step += stride;
  }
};

// Marches a packet. Every lane calls visit(inside, y, primitive, step) together, where `inside` says whether
// it has a sample there. Setting the ray's `end` to 0 terminates it. A packet that cannot scan pauses once it
// is overloaded, and leaves the rest in the storage's traversal. Returns whether it has.
template <class Medium, class Lanes, Search kSearch, class Visit>
__device__ bool march(const Medium& medium, const Bvh& bvh, Packet<Lanes, kSearch>& packet,
                      SharedStorage& storage, Visit visit) {
  const Ray& ray = packet.ray;
  const Lanes lanes = packet.lanes;
  Window window;
  int candidates = 0;
  while (const int size = packet.next_window(window)) {
    candidates += window.has_few_primitives(bvh.count) ? OverloadedPackets::kMaxCandidates : size;
    tighten(packet, window.rays, storage.list, size);
    sort_by_primitive(storage.list, size);
    for (int step = window.begin, until; step < window.end && packet.active_rays(step) & window.rays;
         step = until) {
      const int count = select_covering(storage.list, size, step, storage.ints, until = window.end);
      if (count == 0) continue;
      const int stride = min_stride(medium, storage.ints, count);
      SampleCursor cursor = {align_step(step, stride), 0};
      for (cursor.skip(lanes.sublane(), count, stride);; cursor.skip(lanes.size, count, stride)) {
        const bool active = lanes.is_member(window.rays) && cursor.step < min(until, ray.end);
        if (!__any_sync(kFullMask, active)) break;
        const int primitive = storage.ints[cursor.slot];
        const Float4 y = LocalTransform(bvh.poses[primitive]).local_point(ray.at(cursor.step));
        const bool inside =
            active && ray.begin <= cursor.step && is_inside(y) && has_sample(medium, primitive, cursor.step);
        visit(inside, y, primitive, cursor.step);
      }
    }
    if (kSearch == Search::kBvh && candidates >= OverloadedPackets::kMaxCandidates) return true;
  }
  return false;
}

}  // namespace rk::mvp::cuda
