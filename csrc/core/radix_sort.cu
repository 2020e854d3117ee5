// One kernel moves the items by one digit, as in Onesweep (Adinets and Merrill, 2022). A block ranks its run
// of items, reports how many it has of each digit value, and adds up the reports of the blocks before it.
#include <cub/block/block_scan.cuh>

#include "core/radix_sort.cuh"

namespace rk {
namespace {

constexpr int kSortThreads = 512, kKeysPerThread = 8;
constexpr int kWarps = kSortThreads / kWarp, kRun = kSortThreads * kKeysPerThread;

// A report is a count and a flag: the count is the block's own, or includes those of all earlier blocks.
constexpr uint32_t kOwn = 1u << 30, kRunning = 1u << 31, kCountBits = kOwn - 1;
constexpr int kReportsAtOnce = 8;

// The items with one digit value in earlier blocks. Blocks are numbered as they start, so those are running.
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
      total += seen[k] & kCountBits;
      if (seen[k] & kRunning) return total;
      --block;
    }
  }
  return total;
}

// How many of the warp's earlier items have the same digit. `counts` has those of its earlier calls.
__device__ int rank_in_warp(bool kept, int digit, uint16_t* counts) {
  unsigned peers = __ballot_sync(kAllLanes, kept);
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool set = digit & (1 << bit);
    const unsigned with = __ballot_sync(kAllLanes, set);
    peers &= set ? with : ~with;
  }
  const int rank = counts[digit] + __popc(peers & lanes_below());
  __syncwarp();
  if (kept && peers >> lane_index() == 1) counts[digit] = rank + 1;
  __syncwarp();
  return rank;
}

__global__ void __launch_bounds__(kSortThreads, 2)
    move_by_digit(KeyedItems from, KeyedItems to, int given, Digits digits, int pass, SortLedger* ledger,
                  volatile uint32_t* reports) {
  using Scan = cub::BlockScan<uint64_t, kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ uint16_t of_warp[kWarps][kDigitValues];
  __shared__ uint2 ranked[kRun];
  __shared__ int shifts[kDigitValues], ticket;

  const int warp = threadIdx.x / kWarp, value = threadIdx.x;  // a thread for each digit value, and spare ones
  const bool has_value = value < 1 << digits.width;
  const int count = pass == 0 ? given - ledger->unused : ledger->kept;
  const int everywhere = has_value ? ledger->counts[pass][value] : 0;
  if (int64_t(blockIdx.x) * kRun >= count) return;
  if (threadIdx.x == 0) ticket = atomicAdd(&ledger->tickets[pass], 1);
  for (int k = lane_index(); k < kDigitValues; k += kWarp) of_warp[warp][k] = 0;
  __syncthreads();

  const int block = ticket, first = block * kRun + warp * kWarp * kKeysPerThread + lane_index();
  uint32_t keys[kKeysPerThread];
  int items[kKeysPerThread], ranks[kKeysPerThread];
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    const int place = first + k * kWarp;
    keys[k] = place < count ? from.keys[place] : kDropped;
    items[k] = place < count && from.items ? from.items[place] : place;
  }
#pragma unroll
  for (int k = 0; k < kKeysPerThread; ++k) {
    ranks[k] = rank_in_warp(keys[k] != kDropped, digits.of(keys[k], pass), of_warp[warp]);
  }
  __syncthreads();

  int here = 0;
  if (has_value) {
    for (int w = 0; w < kWarps; ++w) here += of_warp[w][value];
    reports[size_t(block) * kDigitValues + value] = kOwn | here;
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
  if (pass == 0 && block == 0 && threadIdx.x == 0) ledger->kept = int(totals >> 32);
}

}  // namespace

CudaSort::CudaSort(Arena& arena, int count, int low_bit, int bits, KeyedItems result, int extra_words)
    : digits(low_bit, bits, kDigitBits),
      count_(count),
      blocks_(ceil_div(count, kRun)),
      arrays_(arena, count, digits, result),
      ledger(arena.take<SortLedger>(1)),
      extra(arena.take<uint32_t>(extra_words)),
      reports_(arena.take<uint32_t>(size_t(digits.count) * blocks_ * kDigitValues)) {}

void CudaSort::clear(const Stream& stream) const {
  const uint32_t* end = reports_ + size_t(digits.count) * blocks_ * kDigitValues;
  stream.clear(ledger, reinterpret_cast<uintptr_t>(end) - reinterpret_cast<uintptr_t>(ledger));
}

void CudaSort::run(const Stream& stream, bool numbered) const {
  for (int pass = 0; pass < digits.count; ++pass) {
    stream.launch_blocks(move_by_digit, blocks_, kSortThreads, arrays_.source(pass, numbered),
                         arrays_.destination(pass), count_, digits, pass, ledger,
                         reports_ + size_t(pass) * blocks_ * kDigitValues);
  }
}

}  // namespace rk
