// The non-template kernels of CUDA tile binning: the scan of intersection counts, and the tile offsets.
#include <cub/block/block_scan.cuh>
#include <mutex>
#include <vector>

#include "core/tile_binning.cuh"

namespace rk {
namespace {

constexpr int kScanThreads = 512, kItemsPerThread = 4, kScanBlockItems = kScanThreads * kItemsPerThread;

// Inclusive scan of the primitives' intersection counts. Each block publishes its own total, which is never
// zero, and sums those of the blocks that started before it. That is quadratic, but only 50 loads a thread at
// 100 million primitives.
__global__ void __launch_bounds__(kScanThreads)
    scan_isect_counts(IsectPlan plan, const TileBox* boxes_by_id, int* tickets,
                      volatile uint32_t* block_totals) {
  using Scan = cub::BlockScan<uint32_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int ticket;
  __shared__ uint32_t block_prefix;
  const int count = plan.num_isects() ? *plan.count : 0;
  if (int64_t(blockIdx.x) * kScanBlockItems >= count) return;
  if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1), block_prefix = 0;
  __syncthreads();

  const int block = ticket, first = block * kScanBlockItems + threadIdx.x * kItemsPerThread;
  TileBox boxes[kItemsPerThread];
  uint32_t counts[kItemsPerThread], ends[kItemsPerThread], total, prefix = 0;
#pragma unroll
  for (int k = 0; k < kItemsPerThread; ++k) {
    if (first + k < count) boxes[k] = boxes_by_id[plan.ids[first + k]];
    counts[k] = first + k < count ? boxes[k].tiles() : 0;
  }
  Scan(scan).InclusiveSum(counts, ends, total);
  if (threadIdx.x == 0) block_totals[block] = total;
  for (int other = threadIdx.x; other < block; other += kScanThreads) {
    uint32_t block_total = 0;
    while (!block_total) block_total = block_totals[other];
    prefix += block_total;
  }
  prefix = warp_sum(prefix);
  if (lane_id() == 0) atomicAdd(&block_prefix, prefix);
  __syncthreads();

#pragma unroll
  for (int k = 0; k < kItemsPerThread; ++k) {
    if (first + k >= count) break;
    plan.boxes[first + k] = boxes[k];
    const uint32_t end = plan.ends[first + k] = block_prefix + ends[k];
    for (uint32_t chunk = (end - counts[k] + kChunkSize - 1) / kChunkSize; chunk * kChunkSize < end;
         ++chunk) {
      plan.chunk_owners[chunk] = first + k;
    }
  }
}

// Finds each tile's range in the sorted intersections (gsplat: isect_offset_encode). A warp for each tile
// searches the keys, narrowing the range to a 33rd in each round.
__global__ void find_tile_offsets(TileLists lists, int tiles, const int* count) {
  const int64_t tile = thread_index() / kWarpSize;
  if (tile > tiles) return;
  int low = 0, high = *count;
  while (low < high) {
    const int step = (high - low + kWarpSize) / (kWarpSize + 1), probe = low + (lane_id() + 1) * step - 1;
    const int below = __popc(warp_ballot(probe < high && lists.isects.keys[probe] >> kPatchesPerTile < tile));
    low += below * step;
    if (below < kWarpSize) high = vmin(high, low + step - 1);
  }
  if (lane_id() == 0) lists.starts[tile] = low;
  if (lane_id() == 0 && tile > 0) lists.ends[tile - 1] = low;
}

// A counting sort of the tiles by their lists' lengths, to a quarter of an octave. The rasteriser starts the
// long lists first, so that it does not end by waiting for them. No result depends on the order.
__global__ void __launch_bounds__(kMaxBlockSize) order_tiles(TileLists lists, int tiles) {
  constexpr int kBucketsPerLane = 4, kBuckets = kBucketsPerLane * kWarpSize,
                kTilesPerThread = kMaxOrderedTiles / kMaxBlockSize;
  __shared__ int counts[kBuckets];
  if (threadIdx.x < kBuckets) counts[threadIdx.x] = 0;
  int buckets[kTilesPerThread], ranks[kTilesPerThread];
#pragma unroll
  for (int k = 0; k < kTilesPerThread; ++k) {
    const int tile = k * kMaxBlockSize + threadIdx.x;
    if (tile >= tiles) break;
    buckets[k] = kBuckets - 1 - int(4 * log2f(1.f + (lists.starts[tile + 1] - lists.starts[tile])));
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kTilesPerThread; ++k) {
    if (k * kMaxBlockSize + threadIdx.x < tiles) ranks[k] = atomicAdd(counts + buckets[k], 1);
  }
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    int *own = counts + kBucketsPerLane * threadIdx.x, total = 0;
    for (int k = 0; k < kBucketsPerLane; ++k) total += own[k];
    int end = warp_inclusive_sum(total);
    for (int k = kBucketsPerLane - 1; k >= 0; --k) own[k] = end -= own[k];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kTilesPerThread; ++k) {
    const int tile = k * kMaxBlockSize + threadIdx.x;
    if (tile < tiles) lists.order[counts[buckets[k]] + ranks[k]] = tile;
  }
}

__global__ void record_overflow(OverflowStatus overflow, const unsigned long long* num_isects, int capacity) {
  overflow.update(*num_isects, capacity);
}

// Asynchronous copy of one number to the host, which waits only for the work that was queued before it.
class Readback {
 public:
  Readback(const Stream& stream, const unsigned long long* source) {
    cuda_check(cudaMemcpyAsync(slot_.value, source, sizeof *source, cudaMemcpyDeviceToHost, stream.handle()));
    copied_.record(stream);
  }

  int64_t wait() const {
    copied_.wait();
    return *slot_.value;
  }

 private:
  // Pooled pinned memory. A copy to pageable memory would synchronise, and so would freeing a pinned slot.
  struct PinnedSlot {
    static inline std::mutex pool_mutex;
    static inline std::vector<int64_t*> pool;
    int64_t* value;

    PinnedSlot() {
      const std::lock_guard lock(pool_mutex);
      if (pool.empty()) {
        cuda_check(cudaHostAlloc(&value, sizeof *value, cudaHostAllocPortable));
      } else {
        value = pool.back(), pool.pop_back();
      }
    }
    ~PinnedSlot() {
      const std::lock_guard lock(pool_mutex);
      pool.push_back(value);
    }
  } slot_;

  Event copied_;
};

}  // namespace

CudaTileBinning::CudaTileBinning(Arena& arena, const TileGrid& grid)
    : grid_(grid),
      boxes_(arena.allocate<TileBox>(grid.primitives())),
      sorted_boxes_(arena.allocate<TileBox>(grid.primitives())),
      depth_order_(KeyIdArrays::allocate(arena, grid.primitives())),
      depth_sort_(arena, grid.primitives(), 0, 32, depth_order_,
                  ceil_div(grid.primitives(), kScanBlockItems)) {}

CudaTileBinning::TileSort::TileSort(Arena& scratch, const TileGrid& grid, int num_isects, KeyIdArrays result)
    : chunk_owners(scratch.allocate<int>(ceil_div(num_isects, kChunkSize))),
      sort(scratch, num_isects, kPatchesPerTile, grid.tile_bits(), result) {}

int64_t CudaTileBinning::sort_and_count(const Stream& stream) const {
  const Readback total(stream, &depth_sort_.lookback->total);
  depth_sort_.run(stream, true);
  return total.wait();
}

void CudaTileBinning::sort_and_record(const Stream& stream, int capacity,
                                      const OverflowStatus& overflow) const {
  depth_sort_.run(stream, true);
  stream.launch_blocks(record_overflow, 1, 1, overflow, &depth_sort_.lookback->total, capacity);
}

IsectPlan CudaTileBinning::plan_isects(const Stream& stream, const TileSort& tile_sort, int capacity) const {
  // The depth keys are dead after the sort, so their array holds the ends.
  const IsectPlan plan = {depth_order_.ids,  &depth_sort_.lookback->num_kept, sorted_boxes_,
                          depth_order_.keys, tile_sort.chunk_owners,          &depth_sort_.lookback->total,
                          capacity};
  stream.launch_blocks(scan_isect_counts, ceil_div(vmin(grid_.primitives(), capacity), kScanBlockItems),
                       kScanThreads, plan, boxes_, &depth_sort_.lookback->ticket, depth_sort_.extra);
  tile_sort.sort.clear(stream);
  return plan;
}

void CudaTileBinning::sort_by_tile(const Stream& stream, const CudaRadixSort& sort,
                                   const TileLists& lists) const {
  sort.run(stream, false);
  stream.launch(find_tile_offsets, (int64_t(grid_.tiles()) + 1) * kWarpSize, lists, grid_.tiles(),
                &sort.lookback->num_kept);
  if (lists.order) stream.launch_blocks(order_tiles, 1, kMaxBlockSize, lists, grid_.tiles());
}

}  // namespace rk
