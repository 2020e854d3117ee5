// A hierarchical loose grid: finds the boxes that may overlap a tile, in no depth order.
//
// A box is binned once, by its top-left corner, on the finest level where it reaches at most kReach cells
// past that corner's. So a tile need only look that far up and to the left on each level. Unlike lists of
// (tile, box) intersections, this takes memory in proportion to the boxes however large they are, and its
// size is known without synchronising with the device.
#pragma once

#include <climits>
#include <stdexcept>

#include "core/common.h"

namespace rk {

class LooseGrid {
 public:
  static constexpr int kLevels = 11, kReach = 2;

  // The finest cells are 2^finest_shift pixels wide; each level doubles that, and the last is one cell.
  LooseGrid(int width, int height, int batch, int finest_shift)
      : width_(width), height_(height), finest_shift_(finest_shift) {
    int64_t cells = 0;
    for (int level = kLevels - 1; level >= 0; --level) {
      first_cell_[level] = int(cells);
      cells += int64_t(batch) * rows(level) * columns(level);
    }
    if (cells >= INT_MAX - 2) throw std::invalid_argument("the batch holds too many pixels for one call");
    cells_ = int(cells);
  }

  // Keys run from the coarsest level to the finest; the last is for empty boxes.
  RK_HD int keys() const { return cells_ + 1; }
  RK_HD int first_key(int level) const { return first_cell_[level]; }

  RK_HD int key(int image, const PixelBox& box) const {
    if (box.empty()) return cells_;
    const int extent = vmax(box.right - box.left, box.bottom - box.top);
    int level = 0;
    while (level < kLevels - 1 && extent > kReach << shift(level)) ++level;
    return row_key(level, image, box.top >> shift(level)) + (box.left >> shift(level));
  }

  // The rows of cells on a level that can hold boxes overlapping the tile.
  RK_HD Span rows_near(int level, const PixelBox& tile) const { return near(level, tile.top, tile.bottom); }

  // The keys of the cells to search in one such row.
  RK_HD Span keys_near(int level, int image, int row, const PixelBox& tile) const {
    const Span cells = near(level, tile.left, tile.right);
    const int base = row_key(level, image, row);
    return {base + cells.first, base + cells.last};
  }

 private:
  static constexpr int kWholeImage = 30;

  RK_HD int shift(int level) const { return level < kLevels - 1 ? finest_shift_ + level : kWholeImage; }
  RK_HD int columns(int level) const { return ((width_ - 1) >> shift(level)) + 1; }
  RK_HD int rows(int level) const { return ((height_ - 1) >> shift(level)) + 1; }
  RK_HD int row_key(int level, int image, int row) const {
    return first_cell_[level] + (image * rows(level) + row) * columns(level);
  }
  RK_HD Span near(int level, int first, int last) const {
    return {vmax((first >> shift(level)) - kReach, 0), last >> shift(level)};
  }

  int width_, height_, finest_shift_, cells_, first_cell_[kLevels];
};

// Calls visit(k) with the index in the sorted order of each box that may overlap the tile.
template <class Visit>
RK_HD void for_each_near(const LooseGrid& grid, const int* starts, int image, const PixelBox& tile,
                         Visit visit) {
  for (int level = LooseGrid::kLevels - 1; level >= 0; --level) {
    const Span rows = grid.rows_near(level, tile);
    for (int row = rows.first; row <= rows.last; ++row) {
      const Span keys = grid.keys_near(level, image, row, tile);
      for (int k = starts[keys.first]; k < starts[keys.last + 1]; ++k) visit(k);
    }
  }
}

// An image divided into tiles, in row-major order.
struct Tiling {
  int width, height, tile_width, tile_height;

  RK_HD int columns() const { return (width + tile_width - 1) / tile_width; }
  RK_HD int count() const { return columns() * ((height + tile_height - 1) / tile_height); }
  RK_HD PixelBox tile(int index) const {
    const PixelBox whole = PixelBox::from_size(tile_width, tile_height);
    return whole.translated(index % columns() * tile_width, index / columns() * tile_height)
        .clipped_to(PixelBox::from_size(width, height));
  }
};

}  // namespace rk
