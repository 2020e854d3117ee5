// Farthest-point sampling among a few candidates, which a team of threads holds in its registers.
#pragma once

#include "pointops/warp.cuh"

namespace rk::pointops::cuda {

// The team is the first threads of its block. More warps would each repeat the choice of the winner.
constexpr int kTeam = 256, kTeamWarps = kTeam / kWarp;

// It lives in shared memory. The caller fills in `points` and `squared`.
template <int Capacity>
struct Contest {
  Point points[Capacity];
  float squared[Capacity];  // the distance to the nearest sample

  // Picks up to `most` of the first `count` candidates, for as long as the farthest has a key of `floor` or
  // more. Calls take(order, point) for each in one thread, and returns how many there were. The whole block
  // calls it.
  template <class Take>
  __device__ int run(int count, int most, Key floor, const Take& take) {
    constexpr int kShare = Capacity / kTeam;
    Point own[kShare];
    uint32_t bits[kShare];  // as integers, so that a NaN never wins and nothing is flushed to zero
#pragma unroll
    for (int k = 0; k < kShare; ++k) {
      const int slot = k * kTeam + threadIdx.x;
      own[k] = slot < count ? points[slot] : Point::none();
      bits[k] = slot < count ? bits_of(squared[slot]) : 0;
    }
    const bool in_team = threadIdx.x < kTeam;
    for (int order = 0; order < most; ++order) {
      Entry* of_warp = of_warp_[order % 2];
      Entry best = {0, 0};
      if (in_team) {
#pragma unroll
        for (int k = 0; k < kShare; ++k) {
          const Key key = far_key(float_of(bits[k]), own[k].index);
          if (k == 0 || key > best.key) best = {key, k * kTeam + int(threadIdx.x)};
        }
        enter(best, of_warp);
      }
      if (!__syncthreads_or(best.key >= floor)) return order;
      if (!in_team) continue;
      const Point sample = points[winning_slot(of_warp)];
      if (threadIdx.x == 0) take(order, sample);
#pragma unroll
      for (int k = 0; k < kShare; ++k)
        bits[k] = min(bits[k], bits_of(squared_distance(own[k].at, sample.at)));
    }
    return most;
  }

 private:
  struct alignas(16) Entry {
    Key key;
    int slot;
  };

  // Only the keys of empty slots, which are zero, can be equal.
  __device__ static void enter(const Entry& own, Entry* of_warp) {
    const Key ours = warp_max(own.key);
    if (ours ? own.key == ours : lane_index() == 0) of_warp[threadIdx.x / kWarp] = own;
  }

  __device__ static int winning_slot(const Entry* of_warp) {
    const Entry entry = of_warp[lane_index() % kTeamWarps];
    return warp_max(entry.key == warp_max(entry.key) ? uint32_t(entry.slot) : 0u);
  }

  Entry of_warp_[2][kTeamWarps];  // a warp that is a pick ahead writes the other half
};

}  // namespace rk::pointops::cuda
