// Lists of the items that touch each tile of a picture, nearest first.
//
// A tile is cut into eight patches, and an entry of its list has a bit for each patch that the item touches.
// So the sort handles few, large tiles, while a blend visits only what touches its own small patch.
//
// tile_binning_cpu.h and tile_binning.cuh make the lists, in two steps with the same results on both devices:
//   survey(footprints)  sorts the items by depth, and returns how many pairs their bounding boxes could make
//   list(footprints)    writes those pairs in that order, and sorts the ones that do touch stably by tile
// `list_within` does both for lists whose capacity was chosen beforehand, and leaves them empty if it is too
// small. `footprints(item)` gives what an item covers. That has `drawn()`, `depth`, `box(picture)`, and
// `columns(rows, limits)`, the pixels that it may cover within some rows.
#pragma once

#include "core/image_batch.h"
#include "core/radix_sort.h"

namespace rk {

constexpr int kPatch = 8, kPatchesAcross = 4, kPatchesDown = 2, kPatches = kPatchesAcross * kPatchesDown;
constexpr int kTileWidth = kPatch * kPatchesAcross, kTileHeight = kPatch * kPatchesDown;

// A pair's key is its tile, above the bits of its patches.
constexpr int kMostTiles = (1 << (32 - kPatches)) - 1;
// A blend marks a place in the lists with a float, and there are just over so many from 128 on.
constexpr int kMostPairs = 1'000'000'000;

// Tiles are numbered through the batch.
struct TileGrid : Canvas {
  RK_HD int across() const { return (width + kTileWidth - 1) / kTileWidth; }
  RK_HD int down() const { return (height + kTileHeight - 1) / kTileHeight; }
  RK_HD int tiles() const { return pictures * across() * down(); }
  int tile_bits() const { return int(std::bit_width(unsigned(greater(tiles() - 1, 1)))); }

  struct Corner {
    int picture, x, y;
  };

  RK_HD Corner corner(int tile, int patch = 0) const {
    const int row = tile / across(), picture = row / down();
    return {picture, (tile - row * across()) * kTileWidth + patch % kPatchesAcross * kPatch,
            (row - picture * down()) * kTileHeight + patch / kPatchesAcross * kPatch};
  }
};

// The tiles under an item's bounding box, edges included.
struct alignas(8) TileBox {
  uint16_t left, top, right, bottom;

  RK_HD static TileBox under(const Box& box) {
    return {uint16_t(box.left / kTileWidth), uint16_t(box.top / kTileHeight),
            uint16_t(box.right / kTileWidth), uint16_t(box.bottom / kTileHeight)};
  }
  RK_HD int across() const { return right - left + 1; }
  RK_HD int tiles() const { return across() * (bottom - top + 1); }
};

// An item's key for the sort by depth, and its tiles unless it is dropped.
template <class Footprint>
RK_HD uint32_t survey_item(const TileGrid& grid, const Footprint& footprint, TileBox& tiles) {
  const Box box = footprint.drawn() ? footprint.box(grid.picture()) : Box::none();
  tiles = TileBox::under(box);
  return box.empty() ? kDropped : ordered_key(footprint.depth);
}

// The patches that an item touches in one row of tiles.
class TileRow {
 public:
  template <class Footprint>
  RK_HD TileRow(const TileGrid& grid, const Footprint& footprint, int picture, int row)
      : first_tile_((picture * grid.down() + row) * grid.across()) {
    for (int k = 0; k < kPatchesDown; ++k) {
      const int top = row * kTileHeight + k * kPatch;
      const Span pixels =
          footprint.columns({top, lesser(top + kPatch, grid.height) - 1}, {0, grid.width - 1});
      patches_[k] =
          pixels.first > pixels.last ? Span{0, -1} : Span{pixels.first / kPatch, pixels.last / kPatch};
    }
  }

  RK_HD uint32_t key(int column) const {
    uint32_t touched = 0;
    for (int k = 0; k < kPatchesDown; ++k) {
      const int begin = clamp(patches_[k].first - column * kPatchesAcross, 0, kPatchesAcross);
      const int end = clamp(patches_[k].last + 1 - column * kPatchesAcross, 0, kPatchesAcross);
      touched |= ((1u << end) - (1u << begin)) << (k * kPatchesAcross);
    }
    return touched ? uint32_t(first_tile_ + column) << kPatches | touched : kDropped;
  }

 private:
  int first_tile_;
  Span patches_[kPatchesDown];
};

// The list of tile t is at the places from starts[t] up to starts[t + 1]. All of it lies in one array.
struct TileLists {
  int* starts;
  int* ends;  // on the GPU alone, where a list may be thinned out: the place after its last entry
  KeyedItems pairs;
  int capacity;

  static size_t size(const TileGrid& grid, int capacity) { return 2 * (grid.tiles() + size_t(capacity)) + 1; }

  TileLists(const TileGrid& grid, int* memory, size_t size)
      : starts(memory), ends(starts + grid.tiles() + 1), capacity(int(size / 2 - grid.tiles())) {
    int* keys = ends + grid.tiles();
    pairs = {reinterpret_cast<uint32_t*>(keys), keys + capacity};
  }
};

// What `list_within` tells its caller, on the device. It only ever raises these.
struct Demand {
  int64_t* most_pairs;
  float* overflowed;  // may be null; a float, so that it can be summed over ranks with a gradient

  RK_HD void note(int64_t pairs, int capacity) const {
    *most_pairs = greater(*most_pairs, pairs);
    if (overflowed && pairs > capacity) *overflowed = 1.f;
  }
};

class CpuBinning;
class CudaBinning;

template <class On>
using BinningOn = ByDevice<On, CpuBinning, CudaBinning>;

// The footprint of the points with u² + v² <= reach², where u = a dx + b dy and v = c dy for the offset from
// (x, y). Here pixel centres are whole numbers. One with c = 0 is not drawn.
struct Ellipse {
  float x, y, a, b, c, reach, depth;

  RK_HD bool drawn() const { return c > 0.f; }

  RK_HD float half_height() const { return reach / c + kSlack; }

  RK_HD Box box(const Box& picture) const {
    const float wide = reach / c * sqrtf(b * b + c * c) / a;
    const Span across = span_around(x, wide + kSlack, {picture.left, picture.right});
    const Span down = span_around(y, half_height(), {picture.top, picture.bottom});
    return {across.first, down.first, across.last, down.last};
  }

  // The right edge is dx = (√(reach² - c² dy²) - b dy) / a. That is concave, so within some rows it is
  // furthest out at the dy nearest to its peak. The left edge is the same, turned about the centre.
  RK_HD Span columns(Span rows, Span limits) const {
    const float tall = reach / c, peak = -b * tall / sqrtf(b * b + c * c), over_a = 1.f / a;
    const float low = greater(rows.first - y - kSlack, -tall), high = lesser(rows.last - y + kSlack, tall);
    if (!(low <= high)) return {0, -1};
    const auto edge = [&](float dy) {
      return (sqrtf(greater((reach - c * dy) * (reach + c * dy), 0.f)) - b * dy) * over_a + kSlack;
    };
    const float left = x - edge(clamp(peak, -high, -low)), right = x + edge(clamp(peak, low, high));
    return span_between(left, right, limits);
  }

 private:
  static constexpr float kSlack = 0.01f;  // pixels, for rounding
};

}  // namespace rk
