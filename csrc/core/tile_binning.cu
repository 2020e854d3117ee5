// The non-template kernels of CUDA tile binning: the tiles' offsets and their order.
#include <mutex>
#include <vector>

#include "core/tile_binning.cuh"

namespace rk {
namespace {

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
      tile_counts_(arena.allocate<uint8_t>(grid.primitives())),
      depth_order_(KeyIdArrays::allocate(arena, grid.primitives())),
      depth_sort_(arena, grid.primitives(), 0, 32, depth_order_,
                  ceil_div(grid.primitives(), kScanBlockItems)) {}

CudaTileBinning::TileSort::TileSort(Arena& scratch, const TileGrid& grid, int num_isects, KeyIdArrays result)
    : chunk_owners(scratch.allocate<int>(ceil_div(num_isects, kChunkSize))),
      sort(scratch, num_isects, kPatchesPerTile, grid.tile_bits(), result) {}

DepthKeys CudaTileBinning::depth_keys() const {
  return {grid_, depth_sort_.input().keys, tile_counts_, depth_sort_.digits, depth_sort_.lookback};
}

DepthKeys CudaTileBinning::begin_depth_keys(const Stream& stream) const {
  depth_sort_.clear(stream);
  return depth_keys();
}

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

void CudaTileBinning::sort_by_tile(const Stream& stream, const CudaRadixSort& sort,
                                   const TileLists& lists) const {
  sort.run(stream, false);
  stream.launch(find_tile_offsets, (int64_t(grid_.tiles()) + 1) * kWarpSize, lists, grid_.tiles(),
                &sort.lookback->num_kept);
  if (lists.order) stream.launch_blocks(order_tiles, 1, kMaxBlockSize, lists, grid_.tiles());
}

}  // namespace rk
