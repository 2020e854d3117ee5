// Tile binning on CUDA (see tile_binning.h). `count_intersections` waits for the count while the depth sort
// runs; `bin_with_capacity` never synchronises.
#pragma once

#include "core/radix_sort.cuh"
#include "core/tile_binning.h"

namespace rk {

// Intersections are written in equal chunks, so that a primitive as large as the image stalls no thread.
constexpr int kIsectsPerThread = 4, kChunkSize = kBlockSize * kIsectsPerThread, kMaxWriterThreads = 1 << 18;

// The visible primitives, nearest first, and where their intersections are written.
struct IsectPlan {
  const int *ids, *count;
  TileBox* boxes;
  uint32_t* ends;     // exclusive end of each one's intersections
  int* chunk_owners;  // which of them owns the first intersection of each chunk
  const unsigned long long* total;
  int capacity;

  // The number of intersections to write: zero unless all fit.
  __device__ int num_isects() const { return *total <= capacity ? int(*total) : 0; }
};

// Writes each primitive's depth key and tile box, and counts the intersections.
template <class Footprints>
__global__ void __launch_bounds__(kBlockSize)
    write_depth_keys(TileGrid grid, Footprints footprints, TileBox* boxes, uint32_t* keys, RadixDigits digits,
                     LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  unsigned long long num_isects = 0;
  for (int64_t primitive = thread_index(); primitive < grid.primitives();
       primitive += gridDim.x * kBlockSize) {
    TileBox box;
    const uint32_t key = depth_key_and_tiles(grid, footprints(int(primitive)), box);
    keys[primitive] = key, boxes[primitive] = box;
    histogram.add(digits, key);
    if (key != kDroppedKey) num_isects += box.tiles();
  }
  num_isects = warp_sum(num_isects);
  if (lane_id() == 0 && num_isects) atomicAdd(&lookback->total, num_isects);
  histogram.flush(lookback);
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
      const TileBox box = plan.boxes[first + owner];
      const unsigned from_last = ends[owner] - 1 - list_index, rows_up = from_last / box.tiles_x();
      const int image = grid.image_index(ids[k]);
      keys[k] = TileRow(grid, footprints(ids[k]), image, box.bottom - rows_up)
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

  template <class Footprints>
  int64_t count_intersections(const Device& device, const Footprints& footprints) const {
    const Stream stream(device);
    compute_depth_keys(stream, footprints);
    return sort_and_count(stream);
  }

  template <class Footprints>
  void bin(const Device& device, const Footprints& footprints, Arena scratch, const TileLists& lists) const {
    const Stream stream(device);
    const TileSort tile_sort(scratch, grid_, lists.capacity, lists.isects);
    const CudaRadixSort& sort = tile_sort.sort;
    const IsectPlan plan = plan_isects(stream, tile_sort, lists.capacity);
    stream.launch(write_isects<Footprints>,
                  vmin(ceil_div(plan.capacity, kIsectsPerThread), kMaxWriterThreads), grid_, footprints, plan,
                  sort.input(), sort.digits, sort.lookback);
    sort_by_tile(stream, sort, lists);
  }

  template <class Footprints>
  void bin_with_capacity(const Device& device, const Footprints& footprints, Arena scratch,
                         const TileLists& lists, const OverflowStatus& overflow) const {
    const Stream stream(device);
    compute_depth_keys(stream, footprints);
    sort_and_record(stream, lists.capacity, overflow);
    bin(device, footprints, scratch, lists);
  }

 private:
  template <class Footprints>
  void compute_depth_keys(const Stream& stream, const Footprints& footprints) const {
    depth_sort_.clear(stream);
    stream.launch(write_depth_keys<Footprints>, vmin(grid_.primitives(), kHistogramThreads), grid_,
                  footprints, boxes_, depth_sort_.input().keys, depth_sort_.digits, depth_sort_.lookback);
  }

  int64_t sort_and_count(const Stream& stream) const;
  void sort_and_record(const Stream& stream, int capacity, const OverflowStatus& overflow) const;
  IsectPlan plan_isects(const Stream& stream, const TileSort& tile_sort, int capacity) const;
  void sort_by_tile(const Stream& stream, const CudaRadixSort& sort, const TileLists& lists) const;

  TileGrid grid_;
  TileBox *boxes_, *sorted_boxes_;
  KeyIdArrays depth_order_;
  CudaRadixSort depth_sort_;
};

}  // namespace rk
