// Warp-level primitives: ballots, shuffles, reductions and scans. Every lane makes each call.
#pragma once

#include "core/common.h"

namespace rk {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = ~0u;

__device__ inline int lane_id() { return threadIdx.x % kWarpSize; }
__device__ inline unsigned lanemask_lt() { return (1u << lane_id()) - 1; }
__device__ inline unsigned warp_ballot(bool condition) { return __ballot_sync(kFullMask, condition); }
__device__ inline int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }

template <class T>
__device__ T warp_shuffle(T value, int lane) {
  return __shfl_sync(kFullMask, value, lane);
}

template <class T>
__device__ T warp_sum(T value) {
  for (int stride = kWarpSize / 2; stride > 0; stride /= 2)
    value += __shfl_xor_sync(kFullMask, value, stride);
  return value;
}

// The sum over this lane and those below it.
__device__ inline int warp_inclusive_sum(int value) {
  for (int stride = 1; stride < kWarpSize; stride *= 2) {
    const int below = __shfl_up_sync(kFullMask, value, stride);
    if (lane_id() >= stride) value += below;
  }
  return value;
}

// The maximum of an int or an unsigned over the warp. It is one instruction from Ampere on.
template <class T>
__device__ T warp_max(T value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullMask, value);
#else
  for (int stride = kWarpSize / 2; stride > 0; stride /= 2)
    value = max(value, __shfl_xor_sync(kFullMask, value, stride));
  return value;
#endif
}

template <class T>
__device__ T warp_min(T value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kFullMask, value);
#else
  return ~warp_max(~value);
#endif
}

// The 64-bit versions reduce the high half first.
__device__ inline uint64_t warp_max(uint64_t value) {
  const uint32_t high = warp_max(uint32_t(value >> 32));
  return uint64_t(high) << 32 | warp_max(uint32_t(value >> 32) == high ? uint32_t(value) : 0u);
}

__device__ inline uint64_t warp_min(uint64_t value) {
  const uint32_t high = warp_min(uint32_t(value >> 32));
  return uint64_t(high) << 32 | warp_min(uint32_t(value >> 32) == high ? uint32_t(value) : ~0u);
}

}  // namespace rk
