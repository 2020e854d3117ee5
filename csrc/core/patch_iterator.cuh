// A warp's iterator over a tile's list: it yields the entries that intersect the warp's patch, 32 at a time.
#pragma once

#include "core/launch.cuh"
#include "core/tile_binning.h"

namespace rk {

struct alignas(8) ListEntry {
  int primitive;   // negative for none
  int list_index;  // among all the intersections
};

// Filters a tile's list by patch. Step is 1 for front to back, and -1 for back to front. Every lane calls.
template <int Step>
class PatchIterator {
  static constexpr int kLoads = 3, kCapacity = (kLoads + 1) * kWarpSize;

 public:
  // A ring buffer in shared memory, one for each warp.
  using Queue = ListEntry[kCapacity];

  // Iterates over the list indices in [begin, end).
  __device__ PatchIterator(const TileLists& lists, int begin, int end, int patch, Queue& queue)
      : isects_(lists.isects),
        queue_(queue),
        patch_bit_(1u << patch),
        cursor_(Step > 0 ? begin : end - 1),
        remaining_(end - begin) {
    load();
  }

  // Gives the first lanes an entry each, in order, and returns how many. It is 32 until the list runs out.
  __device__ int next(ListEntry& entry) {
    while (tail_ - head_ < kWarpSize && remaining_ > 0) enqueue(), load();
    __syncwarp();
    const int count = vmin(int(tail_ - head_), kWarpSize);
    entry = lane_id() < count ? queue_[(head_ + lane_id()) % kCapacity] : ListEntry{-1, 0};
    head_ += count;
    __syncwarp();
    return count;
  }

 private:
  __device__ int list_index_at(int load) const { return cursor_ + Step * (load * kWarpSize + lane_id()); }

  // Prefetches the next entries. The loads are in flight while the warp composites.
  __device__ void load() {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const bool inside = k * kWarpSize + lane_id() < remaining_;
      keys_[k] = inside ? __ldg(isects_.keys + list_index_at(k)) : 0;
      ids_[k] = inside ? __ldg(isects_.ids + list_index_at(k)) : 0;
    }
  }

  __device__ void enqueue() {
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const unsigned touching = warp_ballot(keys_[k] & patch_bit_);
      if (keys_[k] & patch_bit_)
        queue_[(tail_ + __popc(touching & lanemask_lt())) % kCapacity] = {ids_[k], list_index_at(k)};
      tail_ += __popc(touching);
    }
    cursor_ += Step * kLoads * kWarpSize, remaining_ -= kLoads * kWarpSize;
  }

  KeyIdArrays isects_;
  ListEntry* queue_;
  uint32_t patch_bit_, keys_[kLoads];
  int cursor_, remaining_, ids_[kLoads];
  unsigned head_ = 0, tail_ = 0;
};

}  // namespace rk
