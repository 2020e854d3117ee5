// A warp's way through a tile's list: it is handed the entries that touch its patch, 32 at a time.
#pragma once

#include "core/launch.cuh"
#include "core/tile_binning.h"

namespace rk {

struct alignas(8) ListEntry {
  int item;   // negative for none
  int place;  // in the lists
};

// Step is 1 for nearest first, and -1 for furthest first. All lanes call everything.
template <int Step>
class PatchWalk {
  static constexpr int kLoads = 3, kCapacity = (kLoads + 1) * kWarp;

 public:
  // In shared memory, one for each warp.
  using Queue = ListEntry[kCapacity];

  // Goes over the places from `begin` up to `end`.
  __device__ PatchWalk(const TileLists& lists, int begin, int end, int patch, Queue& queue)
      : pairs_(lists.pairs),
        queue_(queue),
        bit_(1u << patch),
        place_(Step > 0 ? begin : end - 1),
        left_(end - begin) {
    load();
  }

  // Gives the first lanes an entry each, in order, and returns how many. It is 32 until the list runs out.
  __device__ int next(ListEntry& mine) {
    while (tail_ - head_ < kWarp && left_ > 0) enqueue(), load();
    __syncwarp();
    const int count = lesser(int(tail_ - head_), kWarp);
    mine = lane_index() < count ? queue_[(head_ + lane_index()) % kCapacity] : ListEntry{-1, 0};
    head_ += count;
    __syncwarp();
    return count;
  }

 private:
  __device__ int place_of(int load) const { return place_ + Step * (load * kWarp + lane_index()); }

  // These loads are in flight while the warp blends.
  __device__ void load() {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const bool inside = k * kWarp + lane_index() < left_;
      keys_[k] = inside ? __ldg(pairs_.keys + place_of(k)) : 0;
      items_[k] = inside ? __ldg(pairs_.items + place_of(k)) : 0;
    }
  }

  __device__ void enqueue() {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const unsigned touching = lanes_where(keys_[k] & bit_);
      if (keys_[k] & bit_)
        queue_[(tail_ + __popc(touching & lanes_below())) % kCapacity] = {items_[k], place_of(k)};
      tail_ += __popc(touching);
    }
    place_ += Step * kLoads * kWarp, left_ -= kLoads * kWarp;
  }

  KeyedItems pairs_;
  ListEntry* queue_;
  uint32_t bit_, keys_[kLoads];
  int place_, left_, items_[kLoads];
  unsigned head_ = 0, tail_ = 0;
};

}  // namespace rk
