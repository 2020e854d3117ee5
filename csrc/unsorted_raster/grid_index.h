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
  Grid grid;
  int* starts;  // of each cell's items; the last is how many are drawn
  int* order;
  Box* boxes;  // in that order

  Filing(Arena& arena, const Canvas& canvas)
      : grid(canvas.width, canvas.height, canvas.pictures, kCellShift),
        starts(arena.take<int>(grid.keys())),
        order(arena.take<int>(canvas.items())),
        boxes(arena.take<Box>(canvas.items())) {}

  RK_HD int drawn() const { return starts[grid.keys() - 1]; }
  RK_HD uint32_t key(int picture, const Box& box) const {
    return box.empty() ? kDropped : grid.key(picture, box);
  }

  RK_HD void find_start(int cell, const uint32_t* sorted_keys, int count) const {
    starts[cell] = start_of(cell, sorted_keys, count);
  }
};

// The scratch arrays that make a filing.
template <class Sort>
struct SortingWith {
  Box* boxes;  // by item
  uint32_t* sorted_keys;
  Sort sort;

  SortingWith(Arena& arena, const Canvas& canvas, const Filing& filing)
      : boxes(arena.take<Box>(canvas.items())),
        sorted_keys(arena.take<uint32_t>(canvas.items())),
        sort(arena, canvas.items(), 0, std::bit_width(unsigned(filing.grid.keys())),
             {sorted_keys, filing.order}) {}
};

// The pixels whose centres lie within these bounds, with some room for rounding. Any floats are safe to pass.
RK_HD Box pixels_within(const Canvas& canvas, float left, float top, float right, float bottom) {
  constexpr float kSlack = 0.01f, kRelativeSlack = 1e-6f;
  const auto span = [](float low, float high, int pixels) {
    const float slack = kSlack + kRelativeSlack * pixels;
    return span_between(low - .5f - slack, high - .5f + slack, {0, pixels - 1});
  };
  const Span across = span(left, right, canvas.width), down = span(top, bottom, canvas.height);
  return {across.first, down.first, across.last, down.last};
}

}  // namespace rk::unsorted_raster
