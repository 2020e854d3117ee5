// Teams of threads that share one item. Small items get 8 lanes, middling ones a warp and large ones the
// block, so that neither a million specks nor one item the size of the picture leaves the chip idle.
#pragma once

#include "core/launch.cuh"

namespace rk {

// A team sums eight values at once.
constexpr int kOctet = 8;

// The threads form a stamp of Wide x Tall pixels.
template <int Wide, int Tall>
struct Team {
  static constexpr int kWide = Wide, kTall = Tall, kSize = Wide * Tall, kPerBlock = kBlock / kSize;

  __device__ static int rank() { return threadIdx.x % kSize; }

  // The team's total of values[rank() % 8], added in a fixed order. Every thread of the block calls it.
  // Each round of shuffles halves the values that a lane still carries: 7 shuffles instead of 24.
  __device__ static float total(float* values) {
#pragma unroll
    for (int half = kOctet / 2; half > 0; half /= 2) {
      const bool upper = threadIdx.x & half;
#pragma unroll
      for (int k = 0; k < half; ++k) {
        const float kept = upper ? values[k + half] : values[k], sent = upper ? values[k] : values[k + half];
        values[k] = kept + __shfl_xor_sync(kAllLanes, sent, half);
      }
    }
    float sum = values[0];
#pragma unroll
    for (int stride = kOctet; stride < lesser(kSize, kWarp); stride *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, stride);
    }
    if constexpr (kSize > kWarp) {
      __shared__ float of_warp[kBlock / kWarp][kOctet];
      __syncthreads();  // the previous total has been read
      if (lane_index() < kOctet) of_warp[threadIdx.x / kWarp][lane_index()] = sum;
      __syncthreads();
      sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < kBlock / kWarp; ++warp) sum += of_warp[warp][threadIdx.x % kOctet];
    }
    return sum;
  }

  // The reverse layout: values[k] becomes what the thread with rank() % 8 == k holds.
  __device__ static void share(float mine, float* values) {
#pragma unroll
    for (int k = 0; k < kOctet; ++k) values[k] = __shfl_sync(kAllLanes, mine, k, kOctet);
  }
};

using SmallTeam = Team<4, 2>;
using WarpTeam = Team<8, 4>;
using BlockTeam = Team<16, 16>;

// Only the device knows how many items are large, so this is a guess that for_each_team strides over.
inline int blocks_for_teams(int count) {
  constexpr int kForLargeItems = 2048;
  return lesser(count, count / SmallTeam::kPerBlock + kForLargeItems);
}

// Items are listed largest first: [0, large_end) take a block each, [large_end, middle_end) a warp, and the
// rest 8 lanes. Calls work(team, item) in every thread of the block; a team with no item is given -1.
template <class Work>
__device__ void for_each_team(int large_end, int middle_end, int count, Work work) {
  const auto run = [&](auto team, int begin, int end, int block) {
    const int item = begin + block * team.kPerBlock + threadIdx.x / team.kSize;
    work(team, item < end ? item : -1);
  };
  const int first_small = large_end + ceil_div(middle_end - large_end, WarpTeam::kPerBlock);
  const int blocks = first_small + ceil_div(count - middle_end, SmallTeam::kPerBlock);
  for (int block = blockIdx.x; block < blocks; block += gridDim.x) {
    if (block < large_end) {
      work(BlockTeam{}, block);
    } else if (block < first_small) {
      run(WarpTeam{}, large_end, middle_end, block - large_end);
    } else {
      run(SmallTeam{}, middle_end, count, block - first_small);
    }
  }
}

}  // namespace rk
