// What the lanes of a warp work out together. Every lane makes each call.
#pragma once

#include "core/common.h"

namespace rk {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline unsigned lanes_below() { return (1u << lane_index()) - 1; }
__device__ inline unsigned lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }
__device__ inline int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }

template <class T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
__device__ T warp_total(T value) {
  for (int stride = kWarp / 2; stride > 0; stride /= 2) value += __shfl_xor_sync(kAllLanes, value, stride);
  return value;
}

// The sum over this lane and those below it.
__device__ inline int warp_running_total(int value) {
  for (int stride = 1; stride < kWarp; stride *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, stride);
    if (lane_index() >= stride) value += below;
  }
  return value;
}

// Of an int or an unsigned. It is one instruction from Ampere on.
template <class T>
__device__ T warp_greatest(T value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int stride = kWarp / 2; stride > 0; stride /= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, stride));
  return value;
#endif
}

template <class T>
__device__ T warp_least(T value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return ~warp_greatest(~value);
#endif
}

// The high half decides first.
__device__ inline uint64_t warp_greatest(uint64_t value) {
  const uint32_t high = warp_greatest(uint32_t(value >> 32));
  return uint64_t(high) << 32 | warp_greatest(uint32_t(value >> 32) == high ? uint32_t(value) : 0u);
}

__device__ inline uint64_t warp_least(uint64_t value) {
  const uint32_t high = warp_least(uint32_t(value >> 32));
  return uint64_t(high) << 32 | warp_least(uint32_t(value >> 32) == high ? uint32_t(value) : ~0u);
}

}  // namespace rk
