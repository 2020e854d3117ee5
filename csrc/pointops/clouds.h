// Point clouds packed end to end in one array, and the layout of each one's k-d tree.
//
// The k-d tree is implicit in an order of the cloud's points: each aligned run of 2^b of them is a node. So
// there are no links to store, and a search takes several binary splits in one step, with a lane for each
// child.
#pragma once

#include <bit>

#include "pointops/math.h"

namespace rk::pointops {

constexpr int kLeafBits = 5, kLeafSize = 1 << kLeafBits;

// How many aligned runs of 2^bits cover `size` points.
RK_HD int num_runs(int size, int bits) { return int((size + (int64_t(1) << bits) - 1) >> bits); }

// Consecutive rows of an array, such as a cloud or a node of its tree.
struct RowRange {
  int begin, size;

  RK_HD int end() const { return begin + size; }

  // A node's children: the lower takes the largest power of two that leaves some for the upper.
  RK_HD RowRange lower() const {
#ifdef __CUDA_ARCH__
    return {begin, 1 << (31 - __clz(size - 1))};
#else
    return {begin, int(std::bit_floor(unsigned(size - 1)))};
#endif
  }
  RK_HD RowRange upper() const { return {lower().end(), size - lower().size}; }

  // The k-th row of a low-discrepancy sample.
  RK_HD int sample(int k) const { return begin + int(golden_ratio_sample(k, size)); }
};

// The sizes of a batch of clouds.
struct Clouds {
  const int* ends;  // the running totals of their sizes, or null if all have max_size
  int count, total, max_size;

  RK_HD int begin(int cloud) const { return !ends ? cloud * max_size : cloud ? ends[cloud - 1] : 0; }
  RK_HD RowRange rows(int cloud) const {
    return {begin(cloud), ends ? ends[cloud] - begin(cloud) : max_size};
  }
  RK_HD int cloud_of_row(int row) const { return ends ? upper_bound(ends, count - 1, row) : row / max_size; }

  // The runs of 2^bits points of all clouds share one array. A spare slot for each cloud allows for its last,
  // partial run, so where a cloud's runs start needs no table.
  RK_HD int first_run(int cloud, int bits) const { return int(int64_t(begin(cloud)) >> bits) + cloud; }
  RK_HD int runs(int bits) const { return int(int64_t(total) >> bits) + count; }
  RK_HD int cloud_of_run(int run, int bits) const {
    int low = 0, high = count - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      if (first_run(middle, bits) > run) {
        high = middle - 1;
      } else {
        low = middle;
      }
    }
    return low;
  }
};

}  // namespace rk::pointops
