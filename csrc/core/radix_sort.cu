// The CUDA radix sort's kernel. A pass scatters by one digit with decoupled look-back, as in Onesweep
// (Adinets and Merrill, 2022): a block ranks its run of keys, publishes its count of each digit value, and
// sums the counts of the blocks before it.
//
// All the passes are one launch. Blocks are numbered as they start, pass after pass, so any that a block
// waits for is already running.
#include <cub/block/block_scan.cuh>

#include "core/radix_sort.cuh"

namespace rk {
namespace {

constexpr int kKeysPerThread = 8;

// Small inputs are spread over more, smaller blocks.
constexpr int kSmallBlock = 256, kLargeBlock = 512, kMaxSmallSort = 1 << 19;
int threads_for(int count) { return count <= kMaxSmallSort ? kSmallBlock : kLargeBlock; }

// A block's status word is zero until it is published. Then it is one more than the block's own count, or
// else, with this flag, the inclusive prefix: the count of the block and all earlier ones.
constexpr uint32_t kInclusiveFlag = 1u << 31;
constexpr int kLookbackWindow = 8;

// Decoupled look-back: the number of keys with one digit value in earlier blocks.
__device__ int lookback_prefix(const volatile uint32_t* statuses, int block) {
  int total = 0;
  while (block > 0) {
    uint32_t seen[kLookbackWindow];
#pragma unroll
    for (int k = 0; k < kLookbackWindow; ++k) {
      seen[k] = block > k ? statuses[size_t(block - 1 - k) * kRadix] : kInclusiveFlag;
    }
#pragma unroll
    for (int k = 0; k < kLookbackWindow; ++k) {
      if (!seen[k]) break;
      if (seen[k] & kInclusiveFlag) return total + (seen[k] & ~kInclusiveFlag);
      total += seen[k] - 1, --block;
    }
  }
  return total;
}

// The number of the warp's earlier keys with the same digit. `counts` has those of its earlier calls.
__device__ int rank_in_warp(bool kept, int digit, uint16_t* counts) {
  unsigned peers = warp_ballot(kept);
#pragma unroll
  for (int bit = 0; bit < kRadixBits; ++bit) {
    const bool set = digit & (1 << bit);
    const unsigned with = warp_ballot(set);
    peers &= set ? with : ~with;
  }
  const int rank = counts[digit] + __popc(peers & lanemask_lt());
  __syncwarp();
  if (kept && peers >> lane_id() == 1) counts[digit] = rank + 1;
  __syncwarp();
  return rank;
}

struct SortParams {
  DoubleBuffer buffers;
  RadixDigits digits;
  int input_count, blocks;  // `blocks` is per pass
  bool implicit_ids;
  LookbackState* lookback;
  uint32_t* statuses;
};

// The pass and the run of keys that a block sorts. One thread claims it, and waits for the previous pass.
struct BlockAssignment {
  int pass, block, count;

  __device__ static BlockAssignment next(const SortParams& params, int run) {
    const int ticket = atomicAdd(&params.lookback->blocks_started, 1), pass = ticket / params.blocks;
    const volatile LookbackState& lookback = *params.lookback;
    const int first_count = params.input_count - lookback.num_unused, block = ticket - pass * params.blocks;
    if (pass == 0) return {pass, block, first_count};
    const auto await = [&](int earlier, int count) {
      while (lookback.blocks_done[earlier] < ceil_div(count, run)) {
      }
      __threadfence();
    };
    await(0, first_count);
    const int count = lookback.num_kept;
    if (pass > 1 && int64_t(block) * run < count) await(pass - 1, count);
    return {pass, block, count};
  }
};

template <int kSortThreads>
__global__ void __launch_bounds__(kSortThreads, kMaxBlockSize / kSortThreads)
    onesweep_kernel(const __grid_constant__ SortParams params) {
  constexpr int kWarps = kSortThreads / kWarpSize, kRun = kSortThreads * kKeysPerThread;
  using Scan = cub::BlockScan<uint64_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ uint16_t warp_counts[kWarps][kRadix];
  __shared__ uint2 ranked[kRun];
  __shared__ int scatter_offsets[kRadix];
  __shared__ BlockAssignment assignment;

  const int warp = threadIdx.x / kWarpSize;
  const int value = threadIdx.x;  // a thread for each digit value, and spare ones
  if (threadIdx.x == 0) assignment = BlockAssignment::next(params, kRun);
  for (int k = lane_id(); k < kRadix; k += kWarpSize) warp_counts[warp][k] = 0;
  __syncthreads();
  const auto [pass, block, count] = assignment;
  if (int64_t(block) * kRun >= count) return;

  const RadixDigits digits = params.digits;
  const KeyIdArrays from = params.buffers.source(pass, params.implicit_ids),
                    to = params.buffers.destination(pass);
  volatile uint32_t* statuses = params.statuses + size_t(pass) * params.blocks * kRadix;
  const bool has_value = value < 1 << digits.width;
  const int global_count = has_value ? params.lookback->counts[pass][value] : 0;
  const int first = block * kRun + warp * kWarpSize * kKeysPerThread + lane_id();
  uint32_t keys[kKeysPerThread];
  int ids[kKeysPerThread], ranks[kKeysPerThread];
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    const int index = first + k * kWarpSize;
    keys[k] = index < count ? __ldcg(from.keys + index) : kDroppedKey;
    ids[k] = index < count && from.ids ? __ldcg(from.ids + index) : index;
  }
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    ranks[k] = rank_in_warp(keys[k] != kDroppedKey, digits.extract(keys[k], pass), warp_counts[warp]);
  }
  __syncthreads();

  int block_count = 0;
  if (has_value) {
    for (int w = 0; w < kWarps; ++w) block_count += warp_counts[w][value];
    statuses[size_t(block) * kRadix + value] = block_count + 1;
  }
  // One scan finds where each value starts in the result (high half) and in this block (low half).
  uint64_t starts, totals;
  Scan(scan).ExclusiveSum(uint64_t(global_count) << 32 | block_count, starts, totals);
  if (has_value) {
    for (int w = 0, start = int(starts); w < kWarps; ++w) {
      const int in_warp = warp_counts[w][value];
      warp_counts[w][value] = start, start += in_warp;
    }
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    if (keys[k] != kDroppedKey)
      ranked[warp_counts[warp][digits.extract(keys[k], pass)] + ranks[k]] = make_uint2(keys[k], ids[k]);
  }
  if (has_value) {
    const int before = lookback_prefix(statuses + value, block);
    statuses[size_t(block) * kRadix + value] = kInclusiveFlag | (before + block_count);
    scatter_offsets[value] = int(starts >> 32) + before - int(starts);
  }
  __syncthreads();

  for (int k = threadIdx.x; k < int(totals); k += kSortThreads) {
    const int index = k + scatter_offsets[digits.extract(ranked[k].x, pass)];
    to.keys[index] = ranked[k].x, to.ids[index] = ranked[k].y;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  if (pass == 0 && block == 0) params.lookback->num_kept = int(totals >> 32);
  __threadfence();
  atomicAdd(&params.lookback->blocks_done[pass], 1);
}

}  // namespace

CudaRadixSort::CudaRadixSort(Arena& arena, int count, int low_bit, int bits, KeyIdArrays result,
                             int extra_words)
    : digits(low_bit, bits, kRadixBits),
      count_(count),
      blocks_(ceil_div(count, threads_for(count) * kKeysPerThread)),
      buffers_(arena, count, digits, result),
      lookback(arena.allocate<LookbackState>(1)),
      extra(arena.allocate<uint32_t>(extra_words)),
      statuses_(arena.allocate<uint32_t>(size_t(digits.count) * blocks_ * kRadix)) {}

void CudaRadixSort::clear(const Stream& stream) const {
  const uint32_t* end = statuses_ + size_t(digits.count) * blocks_ * kRadix;
  stream.clear(lookback, reinterpret_cast<uintptr_t>(end) - reinterpret_cast<uintptr_t>(lookback));
}

void CudaRadixSort::run(const Stream& stream, bool implicit_ids) const {
  const int threads = threads_for(count_);
  const auto kernel = threads == kSmallBlock ? onesweep_kernel<kSmallBlock> : onesweep_kernel<kLargeBlock>;
  stream.launch_blocks(kernel, digits.count * blocks_, threads,
                       SortParams{buffers_, digits, count_, blocks_, implicit_ids, lookback, statuses_});
}

}  // namespace rk
