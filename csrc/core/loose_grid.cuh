// A warp's search of the loose grid.
#pragma once

#include "core/launch.cuh"
#include "core/loose_grid.h"

namespace rk {

// The boxes that may touch a patch lie in three runs of the sorted order on each level (one on the last).
// Each lane holds one run, and the warp reads them as a single list. The patch lies within one row of cells.
class Candidates {
 public:
  __device__ Candidates(const Grid& grid, const int* starts, int picture, const Box& patch) {
    constexpr int kRows = Grid::kReach + 1;
    static_assert((Grid::kLevels - 1) * kRows < kWarp);
    const int level = lane_index() / kRows;
    const Span rows = grid.rows_near(level, patch);
    const int row = rows.first + lane_index() % kRows;
    int run_begin = 0, run_end = 0;
    if (row <= rows.last) {
      const Span keys = grid.keys_near(level, picture, row, patch);
      run_begin = starts[keys.first], run_end = starts[keys.last + 1];
    }
    list_end_ = warp_running_total(run_end - run_begin);
    list_to_order_ = run_end - list_end_;
  }

  // This warp's share of the list, when the warps of its block divide it between them.
  __device__ Candidates share() const {
    const int each = ceil_div(size(), blockDim.x / kWarp), skipped = threadIdx.x / kWarp * each;
    Candidates own = *this;
    own.list_end_ = clamp(list_end_ - skipped, 0, each), own.list_to_order_ += skipped;
    return own;
  }

  __device__ int size() const { return from_lane(list_end_, kWarp - 1); }

  // The place in the sorted order of the list's item; every lane asks for its own.
  __device__ int operator[](int item) const {
    int run = 0;
    for (int stride = kWarp / 2; stride > 0; stride /= 2) {
      if (from_lane(list_end_, run + stride - 1) <= item) run += stride;
    }
    return item + from_lane(list_to_order_, run);
  }

 private:
  int list_end_, list_to_order_;
};

}  // namespace rk
