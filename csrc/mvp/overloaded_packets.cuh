// Load balancing: packets that meet so many primitives that several warps should share each.
//
// The forward kernel pauses a packet after a fixed number of candidates, and lists it. The more packets are
// listed, the fewer warps each gets, down to one when they alone fill the GPU. The list's order varies from
// run to run, but its length does not, and no result depends on more than that.
#pragma once

#include "mvp/packet.cuh"

namespace rk::mvp::cuda {

// A warp's share of a packet: one of a power of two of parts. An idle warp has a negative packet.
struct PacketPart {
  int packet, part, parts;
};

// Lives from the forward pass to the backward pass.
class OverloadedPackets {
 public:
  // A packet takes a millisecond or two to list and march this many.
  static constexpr int kMaxCandidates = 2048;
  static constexpr int kMaxParts = 128;

  OverloadedPackets(Arena& arena, const RaySource& ray_source)
      : packets_(RayPatches(ray_source.dims).count() * lanes_per_ray(ray_source)),
        helpers_(vmin<int64_t>(int64_t(packets_) * kMaxParts, kWarps)),
        counters_(arena.allocate<Counters>(1)),
        list_(arena.allocate<int>(packets_)),
        flags_(arena.allocate<bool>(packets_)) {}

  RK_HD int packets() const { return packets_; }
  // The warps that a kernel has for the overloaded packets. Backwards, they come first in its grid.
  RK_HD int helpers() const { return helpers_; }

  void clear(const Stream& stream) const { stream.clear(counters_, sizeof(Counters)); }

  // Every packet's warp calls it.
  __device__ void mark(int packet, bool overloaded) const {
    if (lane_id() != 0) return;
    flags_[packet] = overloaded;
    if (overloaded) list_[atomicAdd(&counters_->listed, 1)] = packet;
  }

  // Calls body(part) for each part of each overloaded packet, in whichever warp is free. One kernel may do
  // so.
  template <class Body>
  __device__ void for_each_part(int max_parts, Body body) const {
    const int parts = parts_of_each(max_parts), tasks = counters_->listed * parts;
    if (tasks == 0) return;
    const auto take = [&] { return warp_shuffle(lane_id() == 0 ? atomicAdd(&counters_->taken, 1) : 0, 0); };
    for (int task; (task = take()) < tasks;) body(PacketPart{list_[task / parts], task % parts, parts});
  }

  // A helper warp's share. There are none if each packet would have one part.
  __device__ PacketPart helper_part(int max_parts) const {
    const int parts = parts_of_each(max_parts), slot = warp_index() / parts;
    return {parts > 1 && slot < counters_->listed ? list_[slot] : -1, warp_index() % parts, parts};
  }
  __device__ bool is_left_to_helpers(int packet) const {
    return flags_[packet] & (counters_->listed <= helpers_ / 2);
  }

 private:
  // About twice as many as a large GPU runs at once.
  static constexpr int kWarps = 8192;

  struct Counters {
    int listed, taken;
  };

  __device__ int parts_of_each(int max_parts) const {
    return 1 << (31 - __clz(clamp(helpers_ / vmax(counters_->listed, 1), 1, max_parts)));
  }

  int packets_, helpers_;
  Counters* counters_;
  int* list_;
  bool* flags_;
};

}  // namespace rk::mvp::cuda
