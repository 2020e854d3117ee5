// Bitonic sort across the lanes of a warp. Every lane makes each call.
#pragma once

#include "core/warp.cuh"

namespace rk::pointops::cuda {

// A bitonic network step: of two threads that first differ in the bit `stride`, the lower keeps the
// minimum.
template <class T>
__device__ T compare_exchange(T mine, T theirs, int stride) {
  return (theirs < mine) == !(threadIdx.x & stride) ? theirs : mine;
}

// Sorts each run of Size lanes, given that it is bitonic: it rises and then falls, or the reverse.
template <int Size, class T>
__device__ T bitonic_merge(T key) {
#pragma unroll
  for (int stride = Size / 2; stride > 0; stride /= 2)
    key = compare_exchange(key, __shfl_xor_sync(kFullMask, key, stride), stride);
  return key;
}

// Sorts each run of Size lanes.
template <int Size = kWarpSize, class T>
__device__ T warp_sort(T key) {
  if constexpr (Size > 2) key = warp_sort<Size / 2>(key);
  return bitonic_merge<Size / 2>(compare_exchange(key, __shfl_xor_sync(kFullMask, key, Size - 1), Size / 2));
}

}  // namespace rk::pointops::cuda
