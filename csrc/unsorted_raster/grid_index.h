// The items in the order of a loose grid (core/loose_grid.h), which is the order in which a pixel meets them.
#pragma once

#include "core/image_batch.h"
#include "core/loose_grid.h"
#include "core/radix_sort.h"

namespace rk::unsorted_raster {

// What `gather` sums for each item.
constexpr int kSums = 8;

// The finest cells are 2^kCellShift pixels wide.
constexpr int kCellShift = 3;

struct Filing {
  LooseGrid grid;
  int* starts;  // of each cell's items; the last is how many are drawn
  int* order;
  PixelBox* boxes;  // in that order

  Filing(Arena& arena, const ImageBatchShape& dims)
      : grid(dims.width, dims.height, dims.images, kCellShift),
        starts(arena.allocate<int>(grid.keys())),
        order(arena.allocate<int>(dims.primitives())),
        boxes(arena.allocate<PixelBox>(dims.primitives())) {}

  RK_HD int drawn() const { return starts[grid.keys() - 1]; }
  RK_HD uint32_t key(int image, const PixelBox& box) const {
    return box.empty() ? kDroppedKey : grid.key(image, box);
  }

  RK_HD void find_start(int cell, const uint32_t* sorted_keys, int count) const {
    starts[cell] = lower_bound(cell, sorted_keys, count);
  }
};

// The scratch arrays that make a filing.
template <class Sort>
struct SortingWith {
  PixelBox* boxes;  // by item
  uint32_t* sorted_keys;
  Sort sort;

  SortingWith(Arena& arena, const ImageBatchShape& dims, const Filing& filing)
      : boxes(arena.allocate<PixelBox>(dims.primitives())),
        sorted_keys(arena.allocate<uint32_t>(dims.primitives())),
        sort(arena, dims.primitives(), 0, std::bit_width(unsigned(filing.grid.keys())),
             {sorted_keys, filing.order}) {}
};

// The pixels whose centres lie within these bounds, with some room for rounding. Any floats are safe to pass.
RK_HD PixelBox pixels_within(const ImageBatchShape& dims, float left, float top, float right, float bottom) {
  constexpr float kSlack = 0.01f, kRelativeSlack = 1e-6f;
  const auto span = [](float low, float high, int pixels) {
    const float slack = kSlack + kRelativeSlack * pixels;
    return span_from_bounds(low - .5f - slack, high - .5f + slack, {0, pixels - 1});
  };
  const Span across = span(left, right, dims.width), down = span(top, bottom, dims.height);
  return {across.first, down.first, across.last, down.last};
}

}  // namespace rk::unsorted_raster
