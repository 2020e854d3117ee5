// The primitives binned into a loose grid (core/loose_grid.h). A pixel visits them in this order.
#pragma once

#include "core/image_batch.h"
#include "core/loose_grid.h"
#include "core/radix_sort.h"

namespace rk::unsorted_raster {

// The number of values that `gather` sums for each primitive.
constexpr int kNumSums = 8;

// The finest cells are 2^kCellShift pixels wide.
constexpr int kCellShift = 3;

// The visible primitives, sorted by grid cell.
struct GridIndex {
  LooseGrid grid;
  int* starts;  // each cell's offset in `ids`; the last is the number visible
  int* ids;
  PixelBox* boxes;  // in the order of `ids`

  GridIndex(Arena& arena, const ImageBatchShape& dims)
      : grid(dims.width, dims.height, dims.images, kCellShift),
        starts(arena.allocate<int>(grid.keys())),
        ids(arena.allocate<int>(dims.primitives())),
        boxes(arena.allocate<PixelBox>(dims.primitives())) {}

  RK_HD int num_visible() const { return starts[grid.keys() - 1]; }
  RK_HD uint32_t key(int image, const PixelBox& box) const {
    return box.empty() ? kDroppedKey : grid.key(image, box);
  }

  RK_HD void find_cell_start(int cell, const uint32_t* sorted_keys, int count) const {
    starts[cell] = lower_bound(cell, sorted_keys, count);
  }
};

// The scratch arrays that build a GridIndex.
template <class Sort>
struct SortBuffers {
  PixelBox* boxes;  // by primitive
  uint32_t* sorted_keys;
  Sort sort;

  SortBuffers(Arena& arena, const ImageBatchShape& dims, const GridIndex& grid_index)
      : boxes(arena.allocate<PixelBox>(dims.primitives())),
        sorted_keys(arena.allocate<uint32_t>(dims.primitives())),
        sort(arena, dims.primitives(), 0, std::bit_width(unsigned(grid_index.grid.keys())),
             {sorted_keys, grid_index.ids}) {}
};

// The pixels whose centres lie within these bounds, with slack for rounding. Any floats are safe to pass.
RK_HD PixelBox pixel_bounds(const ImageBatchShape& dims, float left, float top, float right, float bottom) {
  constexpr float kSlack = 0.01f, kRelativeSlack = 1e-6f;
  const auto span = [](float low, float high, int pixels) {
    const float slack = kSlack + kRelativeSlack * pixels;
    return span_from_bounds(low - .5f - slack, high - .5f + slack, {0, pixels - 1});
  };
  const Span xs = span(left, right, dims.width), ys = span(top, bottom, dims.height);
  return {xs.first, ys.first, xs.last, ys.last};
}

}  // namespace rk::unsorted_raster
