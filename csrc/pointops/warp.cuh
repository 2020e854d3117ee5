// Extremes and sorting across the lanes of a warp. Every lane makes each call.
#pragma once

#include "core/launch.cuh"
#include "pointops/math.h"

namespace rk::pointops::cuda {

// One instruction from Ampere on.
__device__ inline uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  for (int stride = kWarp / 2; stride > 0; stride /= 2)
    value = min(value, __shfl_xor_sync(kAllLanes, value, stride));
  return value;
#endif
}

__device__ inline uint32_t warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return ~warp_min(~value);
#endif
}

__device__ inline Key warp_min(Key key) {
  const uint32_t high = warp_min(distance_bits(key));
  return Key(high) << 32 | warp_min(distance_bits(key) == high ? uint32_t(key) : ~0u);
}

__device__ inline Key warp_max(Key key) {
  const uint32_t high = warp_max(distance_bits(key));
  return Key(high) << 32 | warp_max(distance_bits(key) == high ? uint32_t(key) : 0u);
}

__device__ inline unsigned lanes_where(bool condition) { return __ballot_sync(kAllLanes, condition); }
__device__ inline int first_lane(unsigned lanes) { return __ffs(lanes) - 1; }

template <class T>
__device__ T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// A step of a bitonic network: of two threads that first differ in the bit `top`, the lower keeps the lesser.
template <class T>
__device__ T keep_in_order(T mine, T theirs, int top) {
  return (theirs < mine) == !(threadIdx.x & top) ? theirs : mine;
}

// Sorts each run of Size lanes, given that it rises and then falls, or the reverse.
template <int Size, class T>
__device__ T sort_bitonic(T key) {
#pragma unroll
  for (int top = Size / 2; top > 0; top /= 2)
    key = keep_in_order(key, __shfl_xor_sync(kAllLanes, key, top), top);
  return key;
}

// Sorts each run of Size lanes.
template <int Size = kWarp, class T>
__device__ T warp_sort(T key) {
  if constexpr (Size > 2) key = warp_sort<Size / 2>(key);
  return sort_bitonic<Size / 2>(keep_in_order(key, __shfl_xor_sync(kAllLanes, key, Size - 1), Size / 2));
}

}  // namespace rk::pointops::cuda
