// Tile binning on CUDA (see tile_binning.h). `count_intersections` waits for the count while the depth sort
// runs; `bin_with_capacity` never synchronises.
#pragma once

#include <cub/block/block_scan.cuh>

#include "core/depth_keys.cuh"
#include "core/occupancy.cuh"

namespace rk {

// Intersections are written in equal chunks, so that a primitive as large as the image stalls no thread.
constexpr int kIsectsPerThread = 4, kChunkSize = kBlockSize * kIsectsPerThread;

// The visible primitives, nearest first, and where their intersections are written.
struct IsectPlan {
  const int *ids, *count;
  uint32_t* ends;     // exclusive end of each one's intersections
  int* chunk_owners;  // which of them owns the first intersection of each chunk
  const unsigned long long* total;
  int capacity;

  // The number of intersections to write: zero unless all fit.
  __device__ int num_isects() const { return *total <= capacity ? int(*total) : 0; }
};

template <class Footprints>
__global__ void __launch_bounds__(kBlockSize) write_depth_keys(DepthKeys out, Footprints footprints) {
  __shared__ DigitHistogram histogram;
  DepthKeyWriter writer(out, histogram);
  for (int64_t primitive = thread_index(); primitive < out.grid.primitives();
       primitive += gridDim.x * kBlockSize)
    writer.write(int(primitive), footprints(int(primitive)));
  writer.finish();
}

constexpr int kScanThreads = 512, kItemsPerThread = 4, kScanBlockItems = kScanThreads * kItemsPerThread;

// Inclusive scan of the primitives' intersection counts. Each block publishes its own total, which is never
// zero, and sums those of the blocks that started before it. That is quadratic, but only 50 loads a thread at
// 100 million primitives.
template <class Footprints>
__global__ void __launch_bounds__(kScanThreads)
    scan_isect_counts(IsectPlan plan, DepthKeys depth_keys, Footprints footprints,
                      volatile uint32_t* block_totals) {
  using Scan = cub::BlockScan<uint32_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int ticket;
  __shared__ uint32_t block_prefix;
  const int count = plan.num_isects() ? *plan.count : 0;
  if (int64_t(blockIdx.x) * kScanBlockItems >= count) return;
  if (threadIdx.x == 0) ticket = atomicAdd(&depth_keys.lookback->ticket, 1), block_prefix = 0;
  __syncthreads();

  const int block = ticket, first = block * kScanBlockItems + threadIdx.x * kItemsPerThread;
  uint32_t counts[kItemsPerThread], ends[kItemsPerThread], total, prefix = 0;
#pragma unroll
  for (int k = 0; k < kItemsPerThread; ++k)
    counts[k] = first + k < count ? depth_keys.tile_counts[plan.ids[first + k]] : 0;
#pragma unroll
  for (int k = 0; k < kItemsPerThread; ++k) {
    if (counts[k] == kSaturatedTileCount)
      counts[k] = TileBox::covering(footprints(plan.ids[first + k]).box(depth_keys.grid.bounds())).tiles();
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
    const uint32_t end = plan.ends[first + k] = block_prefix + ends[k];
    for (uint32_t chunk = (end - counts[k] + kChunkSize - 1) / kChunkSize; chunk * kChunkSize < end;
         ++chunk) {
      plan.chunk_owners[chunk] = first + k;
    }
  }
}

// Writes the key and id of each intersection, in depth order. A thread finds its primitive by binary search.
template <class Footprints>
__global__ void __launch_bounds__(kBlockSize)
    write_isects(TileGrid grid, Footprints footprints, IsectPlan plan, KeyIdArrays isects, RadixDigits digits,
                 LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  __shared__ uint32_t ends[kChunkSize];  // each primitive has an intersection, so no chunk spans more
  histogram.clear();
  const int count = *plan.count, total = plan.num_isects();
  if (thread_index() == 0) lookback->num_unused = plan.capacity - total;
  for (int chunk = blockIdx.x; chunk < ceil_div(total, kChunkSize); chunk += gridDim.x) {
    const int first = plan.chunk_owners[chunk];
    for (int k = threadIdx.x; k < kChunkSize; k += kBlockSize)
      ends[k] = first + k < count ? plan.ends[first + k] : ~0u;
    __syncthreads();
    uint32_t keys[kIsectsPerThread];
    int ids[kIsectsPerThread];
#pragma unroll
    for (int k = 0; k < kIsectsPerThread; ++k) {
      const uint32_t list_index = vmin(chunk * kChunkSize + k * kBlockSize + int(threadIdx.x), total - 1);
      int owner = 0;
#pragma unroll
      for (int stride = kChunkSize / 2; stride > 0; stride /= 2)
        owner += ends[owner + stride - 1] <= list_index ? stride : 0;
      ids[k] = plan.ids[first + owner];
      const auto footprint = footprints(ids[k]);
      const TileBox box = TileBox::covering(footprint.box(grid.bounds()));
      const unsigned from_last = ends[owner] - 1 - list_index, rows_up = from_last / box.tiles_x();
      const int image = grid.image_index(ids[k]);
      keys[k] = TileRow(grid, footprint, image, box.bottom - rows_up)
                    .key(box.right - (from_last - rows_up * box.tiles_x()));
    }
#pragma unroll
    for (int k = 0; k < kIsectsPerThread; ++k) {
      const int list_index = chunk * kChunkSize + k * kBlockSize + threadIdx.x;
      if (list_index >= total) break;
      isects.keys[list_index] = keys[k], isects.ids[list_index] = ids[k];
      histogram.add(digits, keys[k]);
    }
    __syncthreads();
  }
  histogram.flush(lookback);
}

class CudaTileBinning {
 public:
  CudaTileBinning(Arena& arena, const TileGrid& grid);

  // The scratch memory of the sort by tile.
  struct TileSort {
    TileSort(Arena& scratch, const TileGrid& grid, int num_isects, KeyIdArrays result = {});

    int* chunk_owners;
    CudaRadixSort sort;
  };

  // Clears the depth sort, and returns the arrays for a kernel to fill. A caller that does so with a kernel
  // of its own passes `has_keys` below.
  DepthKeys begin_depth_keys(const Stream& stream) const;

  template <class Footprints>
  int64_t count_intersections(const Device& device, const Footprints& footprints, bool has_keys) const {
    const Stream stream(device);
    if (!has_keys) compute_depth_keys(stream, footprints);
    return sort_and_count(stream);
  }

  template <class Footprints>
  void bin(const Device& device, const Footprints& footprints, Arena scratch, const TileLists& lists) const {
    const Stream stream(device);
    const TileSort tile_sort(scratch, grid_, lists.capacity, lists.isects);
    const CudaRadixSort& sort = tile_sort.sort;
    const LookbackState* depth_state = depth_sort_.lookback;
    // The depth keys are dead after the sort, so their array holds the ends.
    const IsectPlan plan = {depth_order_.ids,       &depth_state->num_kept, depth_order_.keys,
                            tile_sort.chunk_owners, &depth_state->total,    lists.capacity};
    stream.launch_blocks(scan_isect_counts<Footprints>,
                         ceil_div(vmin(grid_.primitives(), plan.capacity), kScanBlockItems), kScanThreads,
                         plan, depth_keys(), footprints, depth_sort_.extra);
    sort.clear(stream);
    constexpr auto kWriter = write_isects<Footprints>;
    const int blocks = vmin(ceil_div(plan.capacity, kChunkSize), resident_blocks<kWriter, kBlockSize>());
    stream.launch_blocks(kWriter, blocks, kBlockSize, grid_, footprints, plan, sort.input(), sort.digits,
                         sort.lookback);
    sort_by_tile(stream, sort, lists);
  }

  template <class Footprints>
  void bin_with_capacity(const Device& device, const Footprints& footprints, bool has_keys, Arena scratch,
                         const TileLists& lists, const OverflowStatus& overflow) const {
    const Stream stream(device);
    if (!has_keys) compute_depth_keys(stream, footprints);
    sort_and_record(stream, lists.capacity, overflow);
    bin(device, footprints, scratch, lists);
  }

 private:
  template <class Footprints>
  void compute_depth_keys(const Stream& stream, const Footprints& footprints) const {
    stream.launch(write_depth_keys<Footprints>, vmin(grid_.primitives(), kHistogramThreads),
                  begin_depth_keys(stream), footprints);
  }

  DepthKeys depth_keys() const;
  int64_t sort_and_count(const Stream& stream) const;
  void sort_and_record(const Stream& stream, int capacity, const OverflowStatus& overflow) const;
  void sort_by_tile(const Stream& stream, const CudaRadixSort& sort, const TileLists& lists) const;

  TileGrid grid_;
  uint8_t* tile_counts_;
  KeyIdArrays depth_order_;
  CudaRadixSort depth_sort_;
};

}  // namespace rk
