// Load balancing: patches that hold so much of an image's work that a whole block renders each, and not one
// warp.
//
// The warp-per-patch kernel marks them and skips them. In a second kernel, each warp of a block takes a slice
// of such a patch's candidates, and their results are merged in a fixed order.
#pragma once

#include "core/launch.cuh"

namespace rk {

class OverloadedPatches {
 public:
  // Patches are indexed across the whole batch.
  OverloadedPatches(Arena& arena, int patches) : flags_(arena.allocate<bool>(patches)), patches_(patches) {}

  // Records and returns whether a patch is overloaded. Every patch's warp calls it. `primitives` is the
  // number in the whole call.
  __device__ bool mark(int patch, int candidates, int primitives) const {
    const bool overloaded = candidates > vmax(kMinCandidates, primitives / kLoadDivisor);
    if (lane_id() == 0) flags_[patch] = overloaded;
    return overloaded;
  }

  // The second kernel's grid size. It is a prime, so that a column of patches is spread over many blocks.
  int blocks(int primitives) const {
    constexpr int kBlocks = 263;
    return primitives > kMinCandidates ? vmin(patches_, kBlocks) : 0;
  }

  // Calls render(patch) in all the threads of the block, for each of its overloaded patches.
  template <class Render>
  __device__ void for_each(Render render) const {
    const int64_t stride = gridDim.x * blockDim.x;
    for (int64_t first = blockIdx.x; first < patches_; first += stride) {
      const int64_t mine = first + threadIdx.x * gridDim.x, end = vmin<int64_t>(first + stride, patches_);
      if (!__syncthreads_or(mine < end && flags_[mine])) continue;
      for (int64_t patch = first; patch < end; patch += gridDim.x) {
        if (flags_[patch]) render(int(patch));
      }
    }
  }

 private:
  // A primitive is a candidate of about 18 patches, and a GPU runs a few thousand warps at once. So a patch
  // with a 64th of the primitives would hold up the image for several times as long as all the others take.
  static constexpr int kMinCandidates = 4096, kLoadDivisor = 64;

  bool* flags_;
  int patches_;
};

// Reduces the states of a block's warps into the first warp, in order, with merge(state, other). `storage` is
// in shared memory.
template <class State, class Merge>
__device__ void merge_warps(State& state, State (&storage)[kWarpSize], Merge merge) {
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll 1
  for (int other = 1; other < blockDim.x / kWarpSize; ++other) {
    __syncthreads();
    if (warp == other) storage[lane_id()] = state;
    __syncthreads();
    if (warp == 0) merge(state, storage[lane_id()]);
  }
}

}  // namespace rk
