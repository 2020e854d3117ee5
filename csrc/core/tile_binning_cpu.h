// The lists of tile_binning.h on the CPU.
#pragma once

#include <atomic>
#include <numeric>

#include "core/radix_sort_cpu.h"
#include "core/tile_binning.h"

namespace rk {

class CpuBinning {
 public:
  CpuBinning(Arena& arena, const TileGrid& grid)
      : grid_(grid),
        boxes_(arena.take<TileBox>(grid.items())),
        kept_(arena.take<int>(1)),
        nearest_(KeyedItems::take(arena, grid.items())),
        by_depth_(arena, grid.items(), 0, 32, nearest_) {}

  struct ByTile {
    ByTile(Arena& scratch, const TileGrid& grid, int pairs, KeyedItems result = {})
        : sort(scratch, pairs, kPatches, grid.tile_bits(), result) {}

    CpuSort sort;
  };

  template <class Footprints>
  int64_t survey(const Device& device, const Footprints& footprints) const {
    std::atomic<int64_t> total = 0;
    uint32_t* keys = by_depth_.input().keys;
    parallel_ranges(device.threads, grid_.items(), kGrain, [&](int begin, int end) {
      int64_t pairs = 0;
      for (int item = begin; item < end; ++item) {
        keys[item] = survey_item(grid_, footprints(item), boxes_[item]);
        if (keys[item] != kDropped) pairs += boxes_[item].tiles();
      }
      total += pairs;
    });
    *kept_ = by_depth_.run(device.threads, true);
    return total;
  }

  template <class Footprints>
  void list(const Device& device, const Footprints& footprints, Arena scratch, const TileLists& lists) const {
    const CpuSort sort = ByTile(scratch, grid_, lists.capacity, lists.pairs).sort;
    uint32_t* firsts = nearest_.keys;  // the depths have served
    parallel_ranges(device.threads, *kept_, kGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) firsts[k] = boxes_[nearest_.items[k]].tiles();
    });
    std::exclusive_scan(firsts, firsts + *kept_, firsts, 0u);
    parallel_ranges(device.threads, *kept_, kGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) {
        const int soon = nearest_.items[lesser(k + kPrefetch, end - 1)];
        footprints.prefetch(soon), __builtin_prefetch(boxes_ + soon);
        write_pairs(footprints(nearest_.items[k]), nearest_.items[k], sort.input(), firsts[k]);
      }
    });
    const int pairs = sort.run(device.threads, false);
    parallel_ranges(device.threads, grid_.tiles() + 1, kGrain / 16, [&](int begin, int end) {
      for (int tile = begin; tile < end; ++tile) {
        lists.starts[tile] = first_above(lists.pairs.keys, pairs, uint32_t(tile) << kPatches);
      }
    });
  }

  template <class Footprints>
  void list_within(const Device& device, const Footprints& footprints, Arena scratch, TileLists lists,
                   const Demand& demand) const {
    const int64_t pairs = survey(device, footprints);
    demand.note(pairs, lists.capacity);
    if (pairs > lists.capacity) return void(std::fill_n(lists.starts, grid_.tiles() + 1, 0));
    lists.capacity = int(pairs);
    list(device, footprints, scratch, lists);
  }

 private:
  static constexpr int kGrain = 4096, kPrefetch = 12;

  template <class Footprint>
  void write_pairs(const Footprint& footprint, int item, KeyedItems pairs, int place) const {
    const TileBox box = boxes_[item];
    for (int row = box.top; row <= box.bottom; ++row) {
      const TileRow tiles(grid_, footprint, item / grid_.count, row);
      for (int column = box.left; column <= box.right; ++column, ++place) {
        pairs.keys[place] = tiles.key(column), pairs.items[place] = item;
      }
    }
  }

  TileGrid grid_;
  TileBox* boxes_;
  int* kept_;
  KeyedItems nearest_;
  CpuSort by_depth_;
};

}  // namespace rk
