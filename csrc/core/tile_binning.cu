#include <cub/block/block_scan.cuh>
#include <mutex>
#include <vector>

#include "core/tile_binning.cuh"

namespace rk {
namespace {

constexpr int kScanThreads = 512, kItemsPerThread = 4, kScanRun = kScanThreads * kItemsPerThread;

// A running sum of the items' pairs. Each block reports its own total, which is never zero, and adds up those
// of the blocks that started before it. That is quadratic, but only 50 loads a thread at 100 million items.
__global__ void __launch_bounds__(kScanThreads)
    add_up_pairs(PairPlan plan, const TileBox* by_item, int* tickets, volatile uint32_t* reports) {
  using Scan = cub::BlockScan<uint32_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int ticket;
  __shared__ uint32_t before;
  const int count = plan.pairs() ? *plan.count : 0;
  if (int64_t(blockIdx.x) * kScanRun >= count) return;
  if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1), before = 0;
  __syncthreads();

  const int block = ticket, first = block * kScanRun + threadIdx.x * kItemsPerThread;
  TileBox boxes[kItemsPerThread];
  uint32_t pairs[kItemsPerThread], ends[kItemsPerThread], total, earlier = 0;
#pragma unroll
  for (int k = 0; k < kItemsPerThread; ++k) {
    if (first + k < count) boxes[k] = by_item[plan.items[first + k]];
    pairs[k] = first + k < count ? boxes[k].tiles() : 0;
  }
  Scan(scan).InclusiveSum(pairs, ends, total);
  if (threadIdx.x == 0) reports[block] = total;
  for (int other = threadIdx.x; other < block; other += kScanThreads) {
    uint32_t report = 0;
    while (!report) report = reports[other];
    earlier += report;
  }
  earlier = warp_total(earlier);
  if (lane_index() == 0) atomicAdd(&before, earlier);
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kItemsPerThread; ++k) {
    if (first + k >= count) break;
    plan.boxes[first + k] = boxes[k];
    const uint32_t end = plan.ends[first + k] = before + ends[k];
    for (uint32_t chunk = (end - pairs[k] + kChunk - 1) / kChunk; chunk * kChunk < end; ++chunk) {
      plan.chunk_firsts[chunk] = first + k;
    }
  }
}

// A warp for each tile searches the sorted keys, narrowing the range to a 33rd in each round.
__global__ void find_list_starts(TileLists lists, int tiles, const int* count) {
  const int64_t tile = thread_index() / kWarp;
  if (tile > tiles) return;
  int low = 0, high = *count;
  while (low < high) {
    const int step = (high - low + kWarp) / (kWarp + 1), probe = low + (lane_index() + 1) * step - 1;
    const int below = __popc(lanes_where(probe < high && lists.pairs.keys[probe] >> kPatches < tile));
    low += below * step;
    if (below < kWarp) high = lesser(high, low + step - 1);
  }
  if (lane_index() == 0) lists.starts[tile] = low;
  if (lane_index() == 0 && tile > 0) lists.ends[tile - 1] = low;
}

__global__ void note_demand(Demand demand, const unsigned long long* pairs, int capacity) {
  demand.note(*pairs, capacity);
}

// Brings a number to the host, which waits only for the work that was queued before it.
class Readback {
 public:
  Readback(const Stream& stream, const unsigned long long* source) {
    check(cudaMemcpyAsync(slot_.value, source, sizeof *source, cudaMemcpyDeviceToHost, stream.handle()));
    copied_.record(stream);
  }

  int64_t wait() const {
    copied_.wait();
    return *slot_.value;
  }

 private:
  // Page-locked, or the copy itself would wait. Freeing one waits for the GPU, so they are used again.
  struct Slot {
    static inline std::mutex guard;
    static inline std::vector<int64_t*> idle;
    int64_t* value;

    Slot() {
      const std::lock_guard lock(guard);
      if (idle.empty()) {
        check(cudaHostAlloc(&value, sizeof *value, cudaHostAllocPortable));
      } else {
        value = idle.back(), idle.pop_back();
      }
    }
    ~Slot() {
      const std::lock_guard lock(guard);
      idle.push_back(value);
    }
  } slot_;

  Event copied_;
};

}  // namespace

CudaBinning::CudaBinning(Arena& arena, const TileGrid& grid)
    : grid_(grid),
      boxes_(arena.take<TileBox>(grid.items())),
      nearest_boxes_(arena.take<TileBox>(grid.items())),
      nearest_(KeyedItems::take(arena, grid.items())),
      by_depth_(arena, grid.items(), 0, 32, nearest_, ceil_div(grid.items(), kScanRun)) {}

CudaBinning::ByTile::ByTile(Arena& scratch, const TileGrid& grid, int pairs, KeyedItems result)
    : chunk_firsts(scratch.take<int>(ceil_div(pairs, kChunk))),
      sort(scratch, pairs, kPatches, grid.tile_bits(), result) {}

int64_t CudaBinning::sort_and_count(const Stream& stream) const {
  const Readback pairs(stream, &by_depth_.ledger->total);
  by_depth_.run(stream, true);
  return pairs.wait();
}

void CudaBinning::sort_and_note(const Stream& stream, int capacity, const Demand& demand) const {
  by_depth_.run(stream, true);
  stream.launch_blocks(note_demand, 1, 1, demand, &by_depth_.ledger->total, capacity);
}

PairPlan CudaBinning::plan_pairs(const Stream& stream, const ByTile& by_tile, int capacity) const {
  // The depths have served, and make room for the ends.
  const PairPlan plan = {nearest_.items,       &by_depth_.ledger->kept,  nearest_boxes_, nearest_.keys,
                         by_tile.chunk_firsts, &by_depth_.ledger->total, capacity};
  stream.launch_blocks(add_up_pairs, ceil_div(lesser(grid_.items(), capacity), kScanRun), kScanThreads, plan,
                       boxes_, &by_depth_.ledger->ticket, by_depth_.extra);
  by_tile.sort.clear(stream);
  return plan;
}

void CudaBinning::sort_into_lists(const Stream& stream, const CudaSort& sort, const TileLists& lists) const {
  sort.run(stream, false);
  stream.launch(find_list_starts, (int64_t(grid_.tiles()) + 1) * kWarp, lists, grid_.tiles(),
                &sort.ledger->kept);
}

}  // namespace rk
