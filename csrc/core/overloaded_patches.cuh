// Patches that hold so much of a picture's work that a block draws each, and not one warp.
//
// The kernel that draws with warps marks them and leaves them out. In a second kernel, each warp of a block
// takes a share of such a patch's candidates, and their results are merged in a fixed order.
#pragma once

#include "core/launch.cuh"

namespace rk {

class Crowds {
 public:
  // Patches are numbered through the batch.
  Crowds(Arena& arena, int patches) : marks_(arena.take<bool>(patches)), patches_(patches) {}

  // Every patch's warp calls it. `items` is the number in the whole call.
  __device__ bool mark(int patch, int candidates, int items) const {
    const bool crowded = candidates > greater(kLeastCrowd, items / kLargestShare);
    if (lane_index() == 0) marks_[patch] = crowded;
    return crowded;
  }

  // For the second kernel. Their number is a prime, so that a column of patches falls to many of them.
  int blocks(int items) const {
    constexpr int kBlocks = 263;
    return items > kLeastCrowd ? lesser(patches_, kBlocks) : 0;
  }

  // Calls draw(patch) in all the threads of the block, for each of its crowds.
  template <class Draw>
  __device__ void for_each(Draw draw) const {
    const int64_t stride = gridDim.x * blockDim.x;
    for (int64_t first = blockIdx.x; first < patches_; first += stride) {
      const int64_t mine = first + threadIdx.x * gridDim.x, end = lesser<int64_t>(first + stride, patches_);
      if (!__syncthreads_or(mine < end && marks_[mine])) continue;
      for (int64_t patch = first; patch < end; patch += gridDim.x) {
        if (marks_[patch]) draw(int(patch));
      }
    }
  }

 private:
  // An item is a candidate of about 18 patches, and a GPU runs a few thousand warps at once. So a patch with
  // a 64th of the items would hold up the picture for several times as long as all the others take.
  static constexpr int kLeastCrowd = 4096, kLargestShare = 64;

  bool* marks_;
  int patches_;
};

// Leaves in the first warp what merge(state, other) makes of the states of all. `desk` is in shared memory.
template <class State, class Merge>
__device__ void merge_warps(State& state, State (&desk)[kWarp], Merge merge) {
  const int warp = threadIdx.x / kWarp;
#pragma unroll 1
  for (int other = 1; other < blockDim.x / kWarp; ++other) {
    __syncthreads();
    if (warp == other) desk[lane_index()] = state;
    __syncthreads();
    if (warp == 0) merge(state, desk[lane_index()]);
  }
}

}  // namespace rk
