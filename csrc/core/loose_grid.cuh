// A warp-cooperative query of the loose grid.
#pragma once

#include "core/launch.cuh"
#include "core/loose_grid.h"

namespace rk {

// The boxes that may overlap a patch. They lie in three runs of the sorted order on each level (one on the
// last). Each lane holds one run, and the warp reads them as a single list. The patch must lie within one row
// of cells.
class GridCandidates {
 public:
  __device__ GridCandidates(const LooseGrid& grid, const int* starts, int image, const PixelBox& patch) {
    constexpr int kRows = LooseGrid::kReach + 1;
    static_assert((LooseGrid::kLevels - 1) * kRows < kWarpSize);
    const int level = lane_id() / kRows;
    const Span rows = grid.rows_near(level, patch);
    const int row = rows.first + lane_id() % kRows;
    int run_begin = 0, run_end = 0;
    if (row <= rows.last) {
      const Span keys = grid.keys_near(level, image, row, patch);
      run_begin = starts[keys.first], run_end = starts[keys.last + 1];
    }
    list_end_ = warp_inclusive_sum(run_end - run_begin);
    list_to_order_ = run_end - list_end_;
  }

  // This warp's slice of the list, when the warps of its block divide it between them.
  __device__ GridCandidates warp_slice() const {
    const int per_warp = ceil_div(size(), blockDim.x / kWarpSize),
              skipped = threadIdx.x / kWarpSize * per_warp;
    GridCandidates slice = *this;
    slice.list_end_ = clamp(list_end_ - skipped, 0, per_warp), slice.list_to_order_ += skipped;
    return slice;
  }

  __device__ int size() const { return warp_shuffle(list_end_, kWarpSize - 1); }

  // Maps an index in the list to one in the sorted order. Every lane calls it, each with its own.
  __device__ int operator[](int index) const {
    int run = 0;
    for (int stride = kWarpSize / 2; stride > 0; stride /= 2) {
      if (warp_shuffle(list_end_, run + stride - 1) <= index) run += stride;
    }
    return index + warp_shuffle(list_to_order_, run);
  }

 private:
  int list_end_, list_to_order_;
};

}  // namespace rk
