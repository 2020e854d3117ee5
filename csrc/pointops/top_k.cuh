// The smallest keys that a search has met, on the GPU. Every lane makes each call.
#pragma once

#include "pointops/math.h"
#include "pointops/warp_sort.cuh"

namespace rk::pointops::cuda {

// The `size` smallest keys from `min_key` on, sorted across a warp's lanes. A k over 32 takes several
// searches, each for the keys after the last one found.
struct WarpTopK {
  // Sorting 32 keys and merging them costs about as much as inserting this many one by one.
  static constexpr int kMaxInsertions = 10;

  int size;
  Key min_key;
  Key best = kNoNeighbor, worst = kNoNeighbor;  // this lane's, and that of lane size - 1

  // Adds a key from each lane.
  __device__ void add(Key key) {
    const bool better = key < worst && key >= min_key;
    unsigned lanes = warp_ballot(better);
    if (!lanes) return;
    if (__popc(lanes) > kMaxInsertions) {
      const Key sorted = warp_sort(better ? key : kNoNeighbor);
      if (warp_shuffle(best, 0) == kNoNeighbor) {
        best = sorted;
      } else {
        // The lane-wise minima of a rising and a falling run are the smallest 32 of both, and are bitonic.
        best = bitonic_merge<kWarpSize>(vmin(best, warp_shuffle(sorted, kWarpSize - 1 - lane_id())));
      }
    } else {
      for (; lanes; lanes &= lanes - 1) insert(warp_shuffle(key, first_lane(lanes)));
    }
    worst = warp_shuffle(best, size - 1);
  }

  __device__ void insert(Key key) {
    const Key below = __shfl_up_sync(kFullMask, best, 1);
    if (key < best) best = lane_id() > 0 && key < below ? below : key;
  }
};

}  // namespace rk::pointops::cuda
