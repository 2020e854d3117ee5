// A pass moves the items by one digit, as in Onesweep (Adinets and Merrill, 2022). A block ranks its run of
// items, reports how many it has of each digit value, and adds up the reports of the blocks before it.
//
// All the passes are one launch. Blocks are numbered as they start, pass after pass, so any that a block
// waits for is already running.
#include <cub/block/block_scan.cuh>

#include "core/radix_sort.cuh"

namespace rk {
namespace {

constexpr int kKeysPerThread = 8;

// Few items are spread over more, smaller blocks.
constexpr int kSmallBlock = 256, kLargeBlock = 512, kMostFew = 1 << 19;
int threads_for(int count) { return count <= kMostFew ? kSmallBlock : kLargeBlock; }

// A report is zero until it is made. It is one more than the block's own count, or else the count of the
// block and all earlier ones, with this flag.
constexpr uint32_t kRunning = 1u << 31;
constexpr int kReportsAtOnce = 8;

// The items with one digit value in earlier blocks.
__device__ int count_before(const volatile uint32_t* reports, int block) {
  int total = 0;
  while (block > 0) {
    uint32_t seen[kReportsAtOnce];
#pragma unroll
    for (int k = 0; k < kReportsAtOnce; ++k) {
      seen[k] = block > k ? reports[size_t(block - 1 - k) * kDigitValues] : kRunning;
    }
#pragma unroll
    for (int k = 0; k < kReportsAtOnce; ++k) {
      if (!seen[k]) break;
      if (seen[k] & kRunning) return total + (seen[k] & ~kRunning);
      total += seen[k] - 1, --block;
    }
  }
  return total;
}

// How many of the warp's earlier items have the same digit. `counts` has those of its earlier calls.
__device__ int rank_in_warp(bool kept, int digit, uint16_t* counts) {
  unsigned peers = lanes_where(kept);
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool set = digit & (1 << bit);
    const unsigned with = lanes_where(set);
    peers &= set ? with : ~with;
  }
  const int rank = counts[digit] + __popc(peers & lanes_below());
  __syncwarp();
  if (kept && peers >> lane_index() == 1) counts[digit] = rank + 1;
  __syncwarp();
  return rank;
}

struct Job {
  SortArrays arrays;
  Digits digits;
  int given, blocks;  // to a pass
  bool numbered;
  SortLedger* ledger;
  uint32_t* reports;
};

// A block's part in the sort. One thread finds it, and waits until the pass before has ended.
struct Turn {
  int pass, block, count;

  __device__ static Turn next(const Job& job, int run) {
    const int ticket = atomicAdd(&job.ledger->blocks_begun, 1), pass = ticket / job.blocks;
    const volatile SortLedger& ledger = *job.ledger;
    const int first_count = job.given - ledger.unused, block = ticket - pass * job.blocks;
    if (pass == 0) return {pass, block, first_count};
    const auto await = [&](int earlier, int count) {
      while (ledger.blocks_done[earlier] < ceil_div(count, run)) {
      }
      __threadfence();
    };
    await(0, first_count);
    const int count = ledger.kept;
    if (pass > 1 && int64_t(block) * run < count) await(pass - 1, count);
    return {pass, block, count};
  }
};

template <int kSortThreads>
__global__ void __launch_bounds__(kSortThreads, kLargestBlock / kSortThreads)
    move_by_digits(const __grid_constant__ Job job) {
  constexpr int kWarps = kSortThreads / kWarp, kRun = kSortThreads * kKeysPerThread;
  using Scan = cub::BlockScan<uint64_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ uint16_t of_warp[kWarps][kDigitValues];
  __shared__ uint2 ranked[kRun];
  __shared__ int shifts[kDigitValues];
  __shared__ Turn turn;

  const int warp = threadIdx.x / kWarp, value = threadIdx.x;  // a thread for each digit value, and spare ones
  if (threadIdx.x == 0) turn = Turn::next(job, kRun);
  for (int k = lane_index(); k < kDigitValues; k += kWarp) of_warp[warp][k] = 0;
  __syncthreads();
  const auto [pass, block, count] = turn;
  if (int64_t(block) * kRun >= count) return;

  const Digits digits = job.digits;
  const KeyedItems from = job.arrays.source(pass, job.numbered), to = job.arrays.destination(pass);
  volatile uint32_t* reports = job.reports + size_t(pass) * job.blocks * kDigitValues;
  const bool has_value = value < 1 << digits.width;
  const int everywhere = has_value ? job.ledger->counts[pass][value] : 0;
  const int first = block * kRun + warp * kWarp * kKeysPerThread + lane_index();
  uint32_t keys[kKeysPerThread];
  int items[kKeysPerThread], ranks[kKeysPerThread];
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    const int place = first + k * kWarp;
    keys[k] = place < count ? __ldcg(from.keys + place) : kDropped;
    items[k] = place < count && from.items ? __ldcg(from.items + place) : place;
  }
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    ranks[k] = rank_in_warp(keys[k] != kDropped, digits.of(keys[k], pass), of_warp[warp]);
  }
  __syncthreads();

  int here = 0;
  if (has_value) {
    for (int w = 0; w < kWarps; ++w) here += of_warp[w][value];
    reports[size_t(block) * kDigitValues + value] = here + 1;
  }
  // One scan finds where each value starts in the result (high half) and in this block (low half).
  uint64_t starts, totals;
  Scan(scan).ExclusiveSum(uint64_t(everywhere) << 32 | here, starts, totals);
  if (has_value) {
    for (int w = 0, start = int(starts); w < kWarps; ++w) {
      const int in_warp = of_warp[w][value];
      of_warp[w][value] = start, start += in_warp;
    }
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    if (keys[k] != kDropped)
      ranked[of_warp[warp][digits.of(keys[k], pass)] + ranks[k]] = make_uint2(keys[k], items[k]);
  }
  if (has_value) {
    const int before = count_before(reports + value, block);
    reports[size_t(block) * kDigitValues + value] = kRunning | (before + here);
    shifts[value] = int(starts >> 32) + before - int(starts);
  }
  __syncthreads();

  for (int k = threadIdx.x; k < int(totals); k += kSortThreads) {
    const int place = k + shifts[digits.of(ranked[k].x, pass)];
    to.keys[place] = ranked[k].x, to.items[place] = ranked[k].y;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  if (pass == 0 && block == 0) job.ledger->kept = int(totals >> 32);
  __threadfence();
  atomicAdd(&job.ledger->blocks_done[pass], 1);
}

}  // namespace

CudaSort::CudaSort(Arena& arena, int count, int low_bit, int bits, KeyedItems result, int extra_words)
    : digits(low_bit, bits, kDigitBits),
      count_(count),
      blocks_(ceil_div(count, threads_for(count) * kKeysPerThread)),
      arrays_(arena, count, digits, result),
      ledger(arena.take<SortLedger>(1)),
      extra(arena.take<uint32_t>(extra_words)),
      reports_(arena.take<uint32_t>(size_t(digits.count) * blocks_ * kDigitValues)) {}

void CudaSort::clear(const Stream& stream) const {
  const uint32_t* end = reports_ + size_t(digits.count) * blocks_ * kDigitValues;
  stream.clear(ledger, reinterpret_cast<uintptr_t>(end) - reinterpret_cast<uintptr_t>(ledger));
}

void CudaSort::run(const Stream& stream, bool numbered) const {
  const int threads = threads_for(count_);
  const auto kernel = threads == kSmallBlock ? move_by_digits<kSmallBlock> : move_by_digits<kLargeBlock>;
  stream.launch_blocks(kernel, digits.count * blocks_, threads,
                       Job{arrays_, digits, count_, blocks_, numbered, ledger, reports_});
}

}  // namespace rk
