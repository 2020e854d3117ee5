// A loose grid of several levels: finds the boxes that may touch a tile, where their order is free.
//
// A box is filed once, under its top-left corner, on the finest level where it reaches at most kReach cells
// past that corner's. So a tile need only look that far up and to the left on each level. Unlike lists of
// (tile, box) pairs, this takes memory in proportion to the boxes however large they are, and its size is
// known without asking the device.
#pragma once

#include <climits>
#include <stdexcept>

#include "core/common.h"

namespace rk {

class Grid {
 public:
  static constexpr int kLevels = 11, kReach = 2;

  // The finest cells are 2^finest_shift pixels wide; each level doubles that, and the last is one cell.
  Grid(int width, int height, int batch, int finest_shift)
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

  RK_HD int key(int picture, const Box& box) const {
    if (box.empty()) return cells_;
    const int extent = greater(box.right - box.left, box.bottom - box.top);
    int level = 0;
    while (level < kLevels - 1 && extent > kReach << shift(level)) ++level;
    return row_key(level, picture, box.top >> shift(level)) + (box.left >> shift(level));
  }

  // The rows of cells on a level that can hold boxes touching the tile.
  RK_HD Span rows_near(int level, const Box& tile) const { return near(level, tile.top, tile.bottom); }

  // The keys to look under in one such row.
  RK_HD Span keys_near(int level, int picture, int row, const Box& tile) const {
    const Span cells = near(level, tile.left, tile.right);
    const int base = row_key(level, picture, row);
    return {base + cells.first, base + cells.last};
  }

 private:
  static constexpr int kWholePicture = 30;

  RK_HD int shift(int level) const { return level < kLevels - 1 ? finest_shift_ + level : kWholePicture; }
  RK_HD int columns(int level) const { return ((width_ - 1) >> shift(level)) + 1; }
  RK_HD int rows(int level) const { return ((height_ - 1) >> shift(level)) + 1; }
  RK_HD int row_key(int level, int picture, int row) const {
    return first_cell_[level] + (picture * rows(level) + row) * columns(level);
  }
  RK_HD Span near(int level, int first, int last) const {
    return {greater((first >> shift(level)) - kReach, 0), last >> shift(level)};
  }

  int width_, height_, finest_shift_, cells_, first_cell_[kLevels];
};

// Calls visit(k) for the place in the sorted order of each box that may touch the tile.
template <class Visit>
RK_HD void for_each_near(const Grid& grid, const int* starts, int picture, const Box& tile, Visit visit) {
  for (int level = Grid::kLevels - 1; level >= 0; --level) {
    const Span rows = grid.rows_near(level, tile);
    for (int row = rows.first; row <= rows.last; ++row) {
      const Span keys = grid.keys_near(level, picture, row, tile);
      for (int k = starts[keys.first]; k < starts[keys.last + 1]; ++k) visit(k);
    }
  }
}

// A picture cut into tiles, row by row.
struct Tiling {
  int width, height, tile_width, tile_height;

  RK_HD int columns() const { return (width + tile_width - 1) / tile_width; }
  RK_HD int count() const { return columns() * ((height + tile_height - 1) / tile_height); }
  RK_HD Box tile(int index) const {
    const Box whole = Box::of_size(tile_width, tile_height);
    return whole.moved(index % columns() * tile_width, index / columns() * tile_height)
        .within(Box::of_size(width, height));
  }
};

}  // namespace rk
