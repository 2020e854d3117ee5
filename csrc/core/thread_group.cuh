// Thread groups that cooperate on one primitive. Small primitives get 8 lanes, medium ones a warp and large
// ones the block, so that neither a million tiny ones nor one the size of the image leaves the GPU idle.
#pragma once

#include "core/launch.cuh"

namespace rk {

// The lanes of the smallest group, and the number of values that any group reduces at once.
constexpr int kSubwarpSize = 8;

// Size threads, laid over a rectangle of pixels Width across. Size 0 stands for the whole block, whatever its
// size. A thread keeps up to InFlight loads in flight, since waiting for each in turn would leave it mostly
// idle.
template <int Size, int Width, int InFlight>
struct ThreadGroup {
  static constexpr bool kWholeBlock = Size == 0;
  static constexpr int kWidth = Width, kInFlight = InFlight;

  __device__ static int size() { return kWholeBlock ? blockDim.x : Size; }
  __device__ static int rank() { return kWholeBlock ? threadIdx.x : threadIdx.x % size(); }
  __device__ static int height() { return unsigned(size()) / Width; }

  // The group's sum of values[rank() % 8], added in a fixed order. Every thread of the block calls it. Each
  // round of shuffles halves the values that a lane still carries: 7 shuffles instead of 24.
  __device__ static float reduce_scatter(float* values) {
#pragma unroll
    for (int half = kSubwarpSize / 2; half > 0; half /= 2) {
      const bool upper = threadIdx.x & half;
#pragma unroll
      for (int k = 0; k < half; ++k) {
        const float kept = upper ? values[k + half] : values[k], sent = upper ? values[k] : values[k + half];
        values[k] = kept + __shfl_xor_sync(kFullMask, sent, half);
      }
    }
    float sum = sum_across_subwarps(values[0]);
    if constexpr (kWholeBlock) {
      __shared__ float warp_sums[kMaxBlockSize / kWarpSize * kSubwarpSize];
      __syncthreads();  // the previous sum has been read
      if (lane_id() < kSubwarpSize) warp_sums[threadIdx.x / kWarpSize * kSubwarpSize + lane_id()] = sum;
      __syncthreads();
      sum = 0.f;
      for (int k = lane_id(); k < blockDim.x / kWarpSize * kSubwarpSize; k += kWarpSize) sum += warp_sums[k];
      sum = sum_across_subwarps(sum);
    }
    return sum;
  }

  // Sets values[k] to the `mine` of the thread with rank() % 8 == k.
  __device__ static void all_gather(float mine, float* values) {
#pragma unroll
    for (int k = 0; k < kSubwarpSize; ++k) values[k] = __shfl_sync(kFullMask, mine, k, kSubwarpSize);
  }

 private:
  __device__ static float sum_across_subwarps(float sum) {
#pragma unroll
    for (int stride = kSubwarpSize; stride < (kWholeBlock ? kWarpSize : Size); stride *= 2) {
      sum += __shfl_xor_sync(kFullMask, sum, stride);
    }
    return sum;
  }
};

using SubwarpGroup = ThreadGroup<kSubwarpSize, 2, 4>;
using FullWarpGroup = ThreadGroup<kWarpSize, 8, 4>;
using BlockGroup = ThreadGroup<0, 16, 4>;

// The grid size for for_each_thread_group, which strides over it. It is an estimate: only the device knows
// how many primitives are large.
inline int blocks_for_groups(int count, int threads) {
  constexpr int kThreadsForLargePrimitives = 1 << 19;
  return vmin(count, count / (threads / kSubwarpSize) + kThreadsForLargePrimitives / threads);
}

// Calls work(group, primitive) in every thread of the first `blocks` blocks; an idle group is given -1.
// Primitives are listed largest first: [0, large_end) take a block each, [large_end, medium_end) a warp, and
// the rest 8 lanes.
template <class Work>
__device__ void for_each_thread_group(int blocks, int large_end, int medium_end, int count, Work work) {
  // A block's size is a power of two, so a shift divides.
  const auto tasks_for = [](auto group, int primitives) {
    return (unsigned(primitives) + blockDim.x / group.size() - 1) >> (31 - __clz(blockDim.x / group.size()));
  };
  const auto run = [&](auto group, int begin, int end, int task) {
    const int primitive = begin + task * (blockDim.x / group.size()) + threadIdx.x / group.size();
    work(group, primitive < end ? primitive : -1);
  };
  const int first_small = large_end + tasks_for(FullWarpGroup{}, medium_end - large_end);
  const int tasks = first_small + tasks_for(SubwarpGroup{}, count - medium_end);
  for (int task = blockIdx.x; task < tasks; task += blocks) {
    if (task < large_end) {
      work(BlockGroup{}, task);
    } else if (task < first_small) {
      run(FullWarpGroup{}, large_end, medium_end, task - large_end);
    } else {
      run(SubwarpGroup{}, medium_end, count, task - first_small);
    }
  }
}

}  // namespace rk
