// Farthest-point sampling among a few candidates, which a block holds in its registers.
//
// Finding the block's farthest candidate takes far longer than measuring all against it, so one step makes
// several picks. Each warp puts forward its farthest, and these entries are ranked. The first is the next
// pick. A later one follows those before it if none of them is nearer to it than its nearest sample so far,
// and if it beats what else their warps hold. The step takes the entries up to the first that fails.
#pragma once

#include "core/warp.cuh"
#include "pointops/math.h"

namespace rk::pointops::cuda {

constexpr int kContestBlock = kWarpSize * kWarpSize;

// A thread's number with warp and lane swapped, so that a short run of such numbers reaches every warp.
__device__ inline int dealt_index() { return lane_id() * kWarpSize + threadIdx.x / kWarpSize; }

struct Candidate {
  Point point;
  uint32_t squared;  // the distance to the nearest sample, as bits: a NaN never wins, and nothing is flushed

  __device__ static Candidate none() { return {Point::none(), 0}; }
  __device__ Key key() const { return far_key(uint_as_float(squared), point.index); }
};

// It lives in shared memory.
class Contest {
 public:
  // Picks up to `most` of the threads' candidates, for as long as the farthest has a key of `floor` or more.
  // Calls take(order, point) for each in one thread, and returns how many there were.
  template <int Share, class Take>
  __device__ int run(Candidate (&own)[Share], int most, Key floor, const Take& take) {
    for (int picked = 0;;) {
      enter(own);
      __syncthreads();
      rank(floor);
      __syncthreads();
      const unsigned failed = warp_ballot(fails_[lane_id()]);
      const int count = vmin(failed ? first_lane(failed) : kWarpSize, most - picked);
      if (threadIdx.x < count) take(picked + threadIdx.x, ranked_[threadIdx.x]);
      if ((picked += count) == most || count == 0) return picked;
#pragma unroll 1
      for (int pick = 0; pick < count; ++pick) {
        const Point sample = ranked_[pick];
#pragma unroll
        for (Candidate& candidate : own) {
          candidate.squared =
              min(candidate.squared, float_as_uint(squared_distance(candidate.point.at, sample.at)));
        }
      }
    }
  }

 private:
  struct alignas(16) Keys {
    Key best, runner_up;
  };

  template <int Share>
  __device__ void enter(const Candidate (&own)[Share]) {
    Candidate best = own[0];
    Key other = 0;
#pragma unroll
    for (int k = 1; k < Share; ++k) {
      other = vmax(other, vmin(best.key(), own[k].key()));
      if (own[k].key() > best.key()) best = own[k];
    }
    // Only the keys of empty places, which are zero, can be equal.
    const Key ours = warp_max(best.key());
    const bool entered = ours ? best.key() == ours : lane_id() == 0;
    const Key runner_up = warp_max(entered ? other : best.key());
    if (entered)
      entries_[threadIdx.x / kWarpSize] = best.point, keys_[threadIdx.x / kWarpSize] = {ours, runner_up};
  }

  // Each warp holds its own entry against all the others, one to a lane.
  __device__ void rank(Key floor) {
    const int warp = threadIdx.x / kWarpSize;
    const Point ours = entries_[warp], theirs = entries_[lane_id()];
    const Key key = keys_[warp].best;
    const Keys rival = keys_[lane_id()];
    const bool before = rival.best > key || (rival.best == key && lane_id() < warp);
    const bool spoils =
        rival.runner_up > key || float_as_uint(squared_distance(ours.at, theirs.at)) < distance_bits(key);
    const int place = __popc(warp_ballot(before));
    const bool fails = warp_ballot(before && spoils) || key < floor;
    if (lane_id() == 0) ranked_[place] = ours, fails_[place] = fails;
  }

  Point entries_[kWarpSize], ranked_[kWarpSize];
  Keys keys_[kWarpSize];
  int fails_[kWarpSize];
};

}  // namespace rk::pointops::cuda
