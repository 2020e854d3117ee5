// Teams of threads that share one item. Small items get 8 lanes, middling ones a warp and large ones the
// block, so that neither a million specks nor one item the size of the picture leaves the chip idle.
#pragma once

#include "core/launch.cuh"

namespace rk {

// A team sums eight values at once.
constexpr int kOctet = 8;

// The threads form a stamp Wide pixels across. Size 0 stands for the whole block, whatever its size.
// A thread keeps up to InFlight loads in flight, since waiting for each in turn would leave it mostly idle.
template <int Size, int Wide, int InFlight>
struct Team {
  static constexpr bool kWholeBlock = Size == 0;
  static constexpr int kWide = Wide, kInFlight = InFlight;

  __device__ static int size() { return kWholeBlock ? blockDim.x : Size; }
  __device__ static int rank() { return kWholeBlock ? threadIdx.x : threadIdx.x % size(); }
  __device__ static int tall() { return unsigned(size()) / Wide; }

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
    float sum = across_octets(values[0]);
    if constexpr (kWholeBlock) {
      __shared__ float of_warp[kLargestBlock / kWarp * kOctet];
      __syncthreads();  // the previous total has been read
      if (lane_index() < kOctet) of_warp[threadIdx.x / kWarp * kOctet + lane_index()] = sum;
      __syncthreads();
      sum = 0.f;
      for (int k = lane_index(); k < blockDim.x / kWarp * kOctet; k += kWarp) sum += of_warp[k];
      sum = across_octets(sum);
    }
    return sum;
  }

  // The reverse layout: values[k] becomes what the thread with rank() % 8 == k holds.
  __device__ static void share(float mine, float* values) {
#pragma unroll
    for (int k = 0; k < kOctet; ++k) values[k] = __shfl_sync(kAllLanes, mine, k, kOctet);
  }

 private:
  __device__ static float across_octets(float sum) {
#pragma unroll
    for (int stride = kOctet; stride < (kWholeBlock ? kWarp : Size); stride *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, stride);
    }
    return sum;
  }
};

using SmallTeam = Team<kOctet, 2, 4>;
using WarpTeam = Team<kWarp, 8, 4>;
using BlockTeam = Team<0, 16, 4>;

// Only the device knows how many items are large, so this is a guess that for_each_team strides over.
inline int blocks_for_teams(int count, int threads) {
  constexpr int kThreadsForLargeItems = 1 << 19;
  return lesser(count, count / (threads / kOctet) + kThreadsForLargeItems / threads);
}

// Items are listed largest first: [0, large_end) take a block each, [large_end, middle_end) a warp, and the
// rest 8 lanes. Calls work(team, item) in every thread of the first `blocks` blocks; a team with no item is
// given -1.
template <class Work>
__device__ void for_each_team(int blocks, int large_end, int middle_end, int count, Work work) {
  // A block's size is a power of two, so a shift divides.
  const auto tasks_for = [](auto team, int items) {
    return (unsigned(items) + blockDim.x / team.size() - 1) >> (31 - __clz(blockDim.x / team.size()));
  };
  const auto run = [&](auto team, int begin, int end, int task) {
    const int item = begin + task * (blockDim.x / team.size()) + threadIdx.x / team.size();
    work(team, item < end ? item : -1);
  };
  const int first_small = large_end + tasks_for(WarpTeam{}, middle_end - large_end);
  const int tasks = first_small + tasks_for(SmallTeam{}, count - middle_end);
  for (int task = blockIdx.x; task < tasks; task += blocks) {
    if (task < large_end) {
      work(BlockTeam{}, task);
    } else if (task < first_small) {
      run(WarpTeam{}, large_end, middle_end, task - large_end);
    } else {
      run(SmallTeam{}, middle_end, count, task - first_small);
    }
  }
}

}  // namespace rk
