// Tile binning on the CPU (see tile_binning.h).
#pragma once

#include <atomic>
#include <numeric>

#include "core/radix_sort_cpu.h"
#include "core/tile_binning.h"

namespace rk {

class CpuTileBinning {
 public:
  CpuTileBinning(Arena& arena, const TileGrid& grid)
      : grid_(grid),
        boxes_(arena.allocate<TileBox>(grid.primitives())),
        num_visible_(arena.allocate<int>(1)),
        depth_order_(KeyIdArrays::allocate(arena, grid.primitives())),
        depth_sort_(arena, grid.primitives(), 0, 32, depth_order_) {}

  // The scratch memory of the sort by tile.
  struct TileSort {
    TileSort(Arena& scratch, const TileGrid& grid, int num_isects, KeyIdArrays result = {})
        : sort(scratch, num_isects, kPatchesPerTile, grid.tile_bits(), result) {}

    CpuRadixSort sort;
  };

  // No CPU kernel writes the depth keys beforehand.
  template <class Footprints>
  int64_t count_intersections(const Device& device, const Footprints& footprints, bool /*has_keys*/) const {
    std::atomic<int64_t> total = 0;
    uint32_t* keys = depth_sort_.input().keys;
    parallel_ranges(device.threads, grid_.primitives(), kGrain, [&](int begin, int end) {
      int64_t num_isects = 0;
      for (int primitive = begin; primitive < end; ++primitive) {
        keys[primitive] = depth_key_and_tiles(grid_, footprints(primitive), boxes_[primitive]);
        if (keys[primitive] != kDroppedKey) num_isects += boxes_[primitive].tiles();
      }
      total += num_isects;
    });
    *num_visible_ = depth_sort_.run(device.threads, true);
    return total;
  }

  template <class Footprints>
  void bin(const Device& device, const Footprints& footprints, Arena scratch, const TileLists& lists) const {
    const CpuRadixSort sort = TileSort(scratch, grid_, lists.capacity, lists.isects).sort;
    uint32_t* offsets = depth_order_.keys;  // the depth keys are dead after the sort
    parallel_ranges(device.threads, *num_visible_, kGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) offsets[k] = boxes_[depth_order_.ids[k]].tiles();
    });
    std::exclusive_scan(offsets, offsets + *num_visible_, offsets, 0u);
    parallel_ranges(device.threads, *num_visible_, kGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) {
        const int ahead = depth_order_.ids[vmin(k + kPrefetch, end - 1)];
        footprints.prefetch(ahead), __builtin_prefetch(boxes_ + ahead);
        write_isects(footprints(depth_order_.ids[k]), depth_order_.ids[k], sort.input(), offsets[k]);
      }
    });
    const int num_isects = sort.run(device.threads, false);
    parallel_ranges(device.threads, grid_.tiles() + 1, kGrain / 16, [&](int begin, int end) {
      for (int tile = begin; tile < end; ++tile) {
        lists.starts[tile] = upper_bound(lists.isects.keys, num_isects, uint32_t(tile) << kPatchesPerTile);
      }
    });
  }

  template <class Footprints>
  void bin_with_capacity(const Device& device, const Footprints& footprints, bool has_keys, Arena scratch,
                         TileLists lists, const OverflowStatus& overflow) const {
    const int64_t num_isects = count_intersections(device, footprints, has_keys);
    overflow.update(num_isects, lists.capacity);
    if (num_isects > lists.capacity) return void(std::fill_n(lists.starts, grid_.tiles() + 1, 0));
    lists.capacity = int(num_isects);
    bin(device, footprints, scratch, lists);
  }

 private:
  static constexpr int kGrain = 4096, kPrefetch = 12;

  template <class Footprint>
  void write_isects(const Footprint& footprint, int primitive, KeyIdArrays isects, int list_index) const {
    const TileBox box = boxes_[primitive];
    for (int row = box.top; row <= box.bottom; ++row) {
      const TileRow tiles(grid_, footprint, primitive / grid_.count, row);
      for (int column = box.left; column <= box.right; ++column, ++list_index) {
        isects.keys[list_index] = tiles.key(column), isects.ids[list_index] = primitive;
      }
    }
  }

  TileGrid grid_;
  TileBox* boxes_;
  int* num_visible_;
  KeyIdArrays depth_order_;
  CpuRadixSort depth_sort_;
};

}  // namespace rk
