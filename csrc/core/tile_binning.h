// Tile binning: for each tile of an image, the list of the primitives that intersect it, nearest first
// (gsplat: isect_tiles). An intersection, or isect, is one (tile, primitive) entry of those lists.
//
// A tile is divided into eight patches, and an intersection has a bit for each patch that the primitive
// touches. So the sort handles few, large tiles, while the rasteriser visits only what touches its own small
// patch.
//
// tile_binning_cpu.h and tile_binning.cuh bin in two steps, with the same results on both devices:
//   count_intersections  sorts the primitives by depth, and counts the tiles under their bounding boxes
//   bin                  writes those isects in that order, and stably sorts the real ones by tile
// `bin_with_capacity` does both for lists whose capacity was chosen beforehand, and leaves them empty if it
// is too small. `footprints(primitive)` gives what a primitive covers. That has `visible()`, `depth`,
// `box(bounds)`, and `columns(rows, limits)`, the pixels that it may cover within some rows.
#pragma once

#include "core/image_batch.h"
#include "core/radix_sort.h"

namespace rk {

constexpr int kPatchSize = 8, kPatchesX = 4, kPatchesY = 2, kPatchesPerTile = kPatchesX * kPatchesY;
constexpr int kTileWidth = kPatchSize * kPatchesX, kTileHeight = kPatchSize * kPatchesY;

// An intersection's key is its tile's index, above the bit mask of its patches.
constexpr int kMaxTiles = (1 << (32 - kPatchesPerTile)) - 1;
// The rasteriser encodes a list index as a float of 128 or more, and there are just over this many of those.
constexpr int kMaxIsects = 1'000'000'000;

// The tiles of a batch of images, indexed across the whole batch.
struct TileGrid : ImageBatchShape {
  RK_HD int tiles_x() const { return (width + kTileWidth - 1) / kTileWidth; }
  RK_HD int tiles_y() const { return (height + kTileHeight - 1) / kTileHeight; }
  RK_HD int tiles() const { return images * tiles_x() * tiles_y(); }
  int tile_bits() const { return int(std::bit_width(unsigned(vmax(tiles() - 1, 1)))); }

  struct Corner {
    int image, x, y;
  };

  RK_HD Corner corner(int tile, int patch = 0) const {
    const int row = tile / tiles_x(), image = row / tiles_y();
    return {image, (tile - row * tiles_x()) * kTileWidth + patch % kPatchesX * kPatchSize,
            (row - image * tiles_y()) * kTileHeight + patch / kPatchesX * kPatchSize};
  }
};

// The tiles under a primitive's bounding box, edges included.
struct alignas(8) TileBox {
  uint16_t left, top, right, bottom;

  RK_HD static TileBox covering(const PixelBox& box) {
    return {uint16_t(box.left / kTileWidth), uint16_t(box.top / kTileHeight),
            uint16_t(box.right / kTileWidth), uint16_t(box.bottom / kTileHeight)};
  }
  RK_HD int tiles_x() const { return right - left + 1; }
  RK_HD int tiles() const { return tiles_x() * (bottom - top + 1); }
};

// Returns a primitive's key for the depth sort, or kDroppedKey if it is culled, and sets its `tiles`.
template <class Footprint>
RK_HD uint32_t depth_key_and_tiles(const TileGrid& grid, const Footprint& footprint, TileBox& tiles) {
  const PixelBox box = footprint.visible() ? footprint.box(grid.bounds()) : PixelBox::none();
  tiles = TileBox::covering(box);
  return box.empty() ? kDroppedKey : float_to_sort_key(footprint.depth);
}

// The patches that a primitive intersects in one row of tiles.
class TileRow {
 public:
  template <class Footprint>
  RK_HD TileRow(const TileGrid& grid, const Footprint& footprint, int image, int row)
      : first_tile_((image * grid.tiles_y() + row) * grid.tiles_x()) {
    for (int k = 0; k < kPatchesY; ++k) {
      const int top = row * kTileHeight + k * kPatchSize;
      const Span pixels =
          footprint.columns({top, vmin(top + kPatchSize, grid.height) - 1}, {0, grid.width - 1});
      patches_[k] = pixels.first > pixels.last ? Span{0, -1}
                                               : Span{pixels.first / kPatchSize, pixels.last / kPatchSize};
    }
  }

  // The intersection's key for one tile of the row, or kDroppedKey if no patch of it is touched.
  RK_HD uint32_t key(int column) const {
    uint32_t touched = 0;
    for (int k = 0; k < kPatchesY; ++k) {
      const int begin = clamp(patches_[k].first - column * kPatchesX, 0, kPatchesX);
      const int end = clamp(patches_[k].last + 1 - column * kPatchesX, 0, kPatchesX);
      touched |= ((1u << end) - (1u << begin)) << (k * kPatchesX);
    }
    return touched ? uint32_t(first_tile_ + column) << kPatchesPerTile | touched : kDroppedKey;
  }

 private:
  int first_tile_;
  Span patches_[kPatchesY];
};

constexpr int kMaxOrderedTiles = 8192;

// The sorted intersections, in one allocation. Tile t's list is the indices [starts[t], starts[t + 1]).
struct TileLists {
  int* starts;
  int* ends;   // GPU only, where entries may be culled from a list: the index after its last entry
  int* order;  // GPU only: the tiles, those with long lists first. Null if there are too many to need that.
  KeyIdArrays isects;
  int capacity;

  static size_t size(const TileGrid& grid, int capacity) {
    return 2 * (grid.tiles() + size_t(capacity)) + 1 + order_size(grid);
  }

  TileLists(const TileGrid& grid, int* memory, size_t size)
      : starts(memory),
        ends(starts + grid.tiles() + 1),
        order(order_size(grid) ? ends + grid.tiles() : nullptr),
        capacity(int((size - TileLists::size(grid, 0)) / 2)) {
    int* keys = ends + grid.tiles() + order_size(grid);
    isects = {reinterpret_cast<uint32_t*>(keys), keys + capacity};
  }

 private:
  static int order_size(const TileGrid& grid) { return grid.tiles() <= kMaxOrderedTiles ? grid.tiles() : 0; }
};

// What `bin_with_capacity` reports to its caller, in device memory. The values only ever increase.
struct OverflowStatus {
  int64_t* max_isects;
  float* overflowed;  // may be null; a float, so that it can be summed over ranks with a gradient

  RK_HD void update(int64_t num_isects, int capacity) const {
    *max_isects = vmax(*max_isects, num_isects);
    if (overflowed && num_isects > capacity) *overflowed = 1.f;
  }
};

class CpuTileBinning;
class CudaTileBinning;

template <class Backend>
using TileBinningFor = SelectByBackend<Backend, CpuTileBinning, CudaTileBinning>;

// An elliptical footprint: the points with u² + v² <= radius², where u = a dx + b dy and v = c dy for the
// offset from (x, y). Here pixel centres are integers. One with c = 0 is not visible.
struct Ellipse {
  float x, y, a, b, c, radius, depth;

  RK_HD bool visible() const { return c > 0.f; }

  RK_HD float half_height() const { return fmaf(radius, 1.f / c, kSlack); }

  // Several kernels compute this, and must get the same box. So no product is left for a compiler to fuse.
  RK_HD PixelBox box(const PixelBox& bounds) const {
    const float half_width = fmaf(radius / c, sqrtf(fmaf(b, b, c * c)) / a, kSlack);
    const Span xs = span_around(x, half_width, {bounds.left, bounds.right});
    const Span ys = span_around(y, half_height(), {bounds.top, bounds.bottom});
    return {xs.first, ys.first, xs.last, ys.last};
  }

  // The columns covered within some rows. The right edge is dx = (√(radius² - c² dy²) - b dy) / a. That is
  // concave, so it is furthest out at the dy nearest to its peak. The left edge is the same, rotated half a
  // turn about the centre.
  RK_HD Span columns(Span rows, Span limits) const {
    const float max_dy = radius / c, peak = -b * max_dy / sqrtf(b * b + c * c), inv_a = 1.f / a;
    const float low = vmax(rows.first - y - kSlack, -max_dy), high = vmin(rows.last - y + kSlack, max_dy);
    if (!(low <= high)) return {0, -1};
    const auto edge = [&](float dy) {
      return (sqrtf(vmax((radius - c * dy) * (radius + c * dy), 0.f)) - b * dy) * inv_a + kSlack;
    };
    const float left = x - edge(clamp(peak, -high, -low)), right = x + edge(clamp(peak, low, high));
    return span_from_bounds(left, right, limits);
  }

 private:
  static constexpr float kSlack = 0.01f;  // pixels, for rounding
};

}  // namespace rk
