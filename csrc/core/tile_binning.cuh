// The lists of tile_binning.h on the GPU. `survey` waits for the number of pairs, during the sort by depth,
// and `list_within` waits for nothing.
#pragma once

#include "core/radix_sort.cuh"
#include "core/tile_binning.h"

namespace rk {

// Pairs are written in chunks of equal size, so that an item as large as the picture holds nobody up.
constexpr int kPairsPerThread = 4, kChunk = kBlock * kPairsPerThread, kMostWriters = 1 << 18;

// The items that are drawn, nearest first, and where their pairs go.
struct PairPlan {
  const int *items, *count;
  TileBox* boxes;
  uint32_t* ends;     // of each one's pairs
  int* chunk_firsts;  // which of them has the first pair of each chunk
  const unsigned long long* total;
  int capacity;

  // None is written unless all fit.
  __device__ int pairs() const { return *total <= capacity ? int(*total) : 0; }
};

template <class Footprints>
__global__ void __launch_bounds__(kBlock) survey_items(TileGrid grid, Footprints footprints, TileBox* boxes,
                                                       uint32_t* keys, Digits digits, SortLedger* ledger) {
  __shared__ DigitCounter counter;
  counter.clear();
  unsigned long long pairs = 0;
  for (int64_t item = thread_index(); item < grid.items(); item += gridDim.x * kBlock) {
    TileBox box;
    const uint32_t key = survey_item(grid, footprints(int(item)), box);
    keys[item] = key, boxes[item] = box;
    counter.add(digits, key);
    if (key != kDropped) pairs += box.tiles();
  }
  pairs = warp_total(pairs);
  if (lane_index() == 0 && pairs) atomicAdd(&ledger->total, pairs);
  counter.hand_in(ledger);
}

template <class Footprints>
__global__ void __launch_bounds__(kBlock) write_pairs(TileGrid grid, Footprints footprints, PairPlan plan,
                                                      KeyedItems pairs, Digits digits, SortLedger* ledger) {
  __shared__ DigitCounter counter;
  __shared__ uint32_t ends[kChunk];  // every item has a pair, so a chunk spans no more items than this
  counter.clear();
  const int count = *plan.count, total = plan.pairs();
  if (thread_index() == 0) ledger->unused = plan.capacity - total;
  for (int chunk = blockIdx.x; chunk < ceil_div(total, kChunk); chunk += gridDim.x) {
    const int first = plan.chunk_firsts[chunk];
    for (int k = threadIdx.x; k < kChunk; k += kBlock)
      ends[k] = first + k < count ? plan.ends[first + k] : ~0u;
    __syncthreads();
    uint32_t keys[kPairsPerThread];
    int items[kPairsPerThread];
#pragma unroll
    for (int k = 0; k < kPairsPerThread; ++k) {
      const uint32_t place = lesser(chunk * kChunk + k * kBlock + int(threadIdx.x), total - 1);
      int owner = 0;
#pragma unroll
      for (int stride = kChunk / 2; stride > 0; stride /= 2)
        owner += ends[owner + stride - 1] <= place ? stride : 0;
      items[k] = plan.items[first + owner];
      const TileBox box = plan.boxes[first + owner];
      const unsigned from_last = ends[owner] - 1 - place, up = from_last / box.across();
      const int picture = grid.picture_of(items[k]);
      keys[k] = TileRow(grid, footprints(items[k]), picture, box.bottom - up)
                    .key(box.right - (from_last - up * box.across()));
    }
#pragma unroll
    for (int k = 0; k < kPairsPerThread; ++k) {
      const int place = chunk * kChunk + k * kBlock + threadIdx.x;
      if (place >= total) break;
      pairs.keys[place] = keys[k], pairs.items[place] = items[k];
      counter.add(digits, keys[k]);
    }
    __syncthreads();
  }
  counter.hand_in(ledger);
}

class CudaBinning {
 public:
  CudaBinning(Arena& arena, const TileGrid& grid);

  struct ByTile {
    ByTile(Arena& scratch, const TileGrid& grid, int pairs, KeyedItems result = {});

    int* chunk_firsts;
    CudaSort sort;
  };

  template <class Footprints>
  int64_t survey(const Device& device, const Footprints& footprints) const {
    const Stream stream(device);
    key_by_depth(stream, footprints);
    return sort_and_count(stream);
  }

  template <class Footprints>
  void list(const Device& device, const Footprints& footprints, Arena scratch, const TileLists& lists) const {
    const Stream stream(device);
    const ByTile by_tile(scratch, grid_, lists.capacity, lists.pairs);
    const CudaSort& sort = by_tile.sort;
    const PairPlan plan = plan_pairs(stream, by_tile, lists.capacity);
    stream.launch(write_pairs<Footprints>, lesser(ceil_div(plan.capacity, kPairsPerThread), kMostWriters),
                  grid_, footprints, plan, sort.input(), sort.digits, sort.ledger);
    sort_into_lists(stream, sort, lists);
  }

  template <class Footprints>
  void list_within(const Device& device, const Footprints& footprints, Arena scratch, const TileLists& lists,
                   const Demand& demand) const {
    const Stream stream(device);
    key_by_depth(stream, footprints);
    sort_and_note(stream, lists.capacity, demand);
    list(device, footprints, scratch, lists);
  }

 private:
  template <class Footprints>
  void key_by_depth(const Stream& stream, const Footprints& footprints) const {
    by_depth_.clear(stream);
    stream.launch(survey_items<Footprints>, lesser(grid_.items(), kCountingThreads), grid_, footprints,
                  boxes_, by_depth_.input().keys, by_depth_.digits, by_depth_.ledger);
  }

  int64_t sort_and_count(const Stream& stream) const;
  void sort_and_note(const Stream& stream, int capacity, const Demand& demand) const;
  PairPlan plan_pairs(const Stream& stream, const ByTile& by_tile, int capacity) const;
  void sort_into_lists(const Stream& stream, const CudaSort& sort, const TileLists& lists) const;

  TileGrid grid_;
  TileBox *boxes_, *nearest_boxes_;
  KeyedItems nearest_;
  CudaSort by_depth_;
};

}  // namespace rk
