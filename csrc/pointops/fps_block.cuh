// Farthest point sampling (FPS) among a few candidates, which a block holds in its registers.
//
// Finding the block's farthest candidate takes far longer than updating all the distances, so one step makes
// several picks. Each warp nominates its farthest, and the nominees are ranked. The first is the next pick. A
// later one follows those before it if none of them is nearer to it than its nearest sample so far, and if it
// beats what else their warps hold. The step takes the nominees up to the first that fails.
#pragma once

#include "core/warp.cuh"
#include "pointops/math.h"

namespace rk::pointops::cuda {

constexpr int kFpsBlockSize = kWarpSize * kWarpSize;

// A thread's index with warp and lane swapped, so that a short run of such indices reaches every warp.
__device__ inline int transposed_thread_index() { return lane_id() * kWarpSize + threadIdx.x / kWarpSize; }

struct Candidate {
  Point point;
  uint32_t dist2;  // squared, to the nearest sample, as bits: a NaN never wins, and nothing is flushed

  __device__ static Candidate none() { return {Point::none(), 0}; }
  __device__ Key key() const { return far_key(uint_as_float(dist2), point.index); }
  __device__ void add_sample(const Point& sample) {
    dist2 = min(dist2, float_as_uint(squared_distance(point.position, sample.position)));
  }
};

// The block-wide sampler, which lives in shared memory.
class BlockFps {
 public:
  // Picks up to `max_picks` of the threads' candidates, for as long as the farthest has a key of `threshold`
  // or more. Calls emit(order, point) for each in one thread, and returns how many there were.
  template <int PerThread, class Emit>
  __device__ int run(Candidate (&own)[PerThread], int max_picks, Key threshold, const Emit& emit) {
    for (int picked = 0;;) {
      nominate(own);
      __syncthreads();
      rank(threshold);
      __syncthreads();
      const unsigned failed = warp_ballot(fails_[lane_id()]);
      const int count = vmin(failed ? first_lane(failed) : kWarpSize, max_picks - picked);
      if (threadIdx.x < count) emit(picked + threadIdx.x, ranked_[threadIdx.x]);
      if ((picked += count) == max_picks || count == 0) return picked;
#pragma unroll 1
      for (int pick = 0; pick < count; ++pick) {
        const Point sample = ranked_[pick];
#pragma unroll
        for (Candidate& candidate : own) candidate.add_sample(sample);
      }
    }
  }

 private:
  struct alignas(16) TopKeys {
    Key best, runner_up;
  };

  template <int PerThread>
  __device__ void nominate(const Candidate (&own)[PerThread]) {
    Candidate best = own[0];
    Key second = 0;
#pragma unroll
    for (int k = 1; k < PerThread; ++k) {
      second = vmax(second, vmin(best.key(), own[k].key()));
      if (own[k].key() > best.key()) best = own[k];
    }
    // Only the keys of empty slots, which are zero, can be equal.
    const Key warp_best = warp_max(best.key());
    const bool nominated = warp_best ? best.key() == warp_best : lane_id() == 0;
    const Key runner_up = warp_max(nominated ? second : best.key());
    if (nominated) {
      nominees_[threadIdx.x / kWarpSize] = best.point;
      keys_[threadIdx.x / kWarpSize] = {warp_best, runner_up};
    }
  }

  // Each warp compares its own nominee with all the others, one to a lane.
  __device__ void rank(Key threshold) {
    const int warp = threadIdx.x / kWarpSize;
    const Point ours = nominees_[warp], theirs = nominees_[lane_id()];
    const Key key = keys_[warp].best;
    const TopKeys their_keys = keys_[lane_id()];
    const bool before = their_keys.best > key || (their_keys.best == key && lane_id() < warp);
    const bool conflicts =
        their_keys.runner_up > key ||
        float_as_uint(squared_distance(ours.position, theirs.position)) < key_distance_bits(key);
    const int slot = __popc(warp_ballot(before));
    const bool fails = warp_ballot(before && conflicts) || key < threshold;
    if (lane_id() == 0) ranked_[slot] = ours, fails_[slot] = fails;
  }

  Point nominees_[kWarpSize], ranked_[kWarpSize];
  TopKeys keys_[kWarpSize];
  int fails_[kWarpSize];
};

}  // namespace rk::pointops::cuda
