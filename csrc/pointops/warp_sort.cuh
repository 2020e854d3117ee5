// Sorting across the lanes of a warp. Every lane makes each call.
#pragma once

#include "core/warp.cuh"

namespace rk::pointops::cuda {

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
    key = keep_in_order(key, __shfl_xor_sync(kFullMask, key, top), top);
  return key;
}

// Sorts each run of Size lanes.
template <int Size = kWarpSize, class T>
__device__ T warp_sort(T key) {
  if constexpr (Size > 2) key = warp_sort<Size / 2>(key);
  return sort_bitonic<Size / 2>(keep_in_order(key, __shfl_xor_sync(kFullMask, key, Size - 1), Size / 2));
}

}  // namespace rk::pointops::cuda
