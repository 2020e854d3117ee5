// Clouds that lie end to end in one array, and the shape of the k-d tree that each gets.
//
// A tree is only an order of its cloud's points: each aligned run of 2^b of them is a node. So there are no
// links to store, and a search takes several binary splits in one step, with a lane for each child.
#pragma once

#include <bit>

#include "pointops/math.h"

namespace rk::pointops {

constexpr int kLeafBits = 5, kLeafSize = 1 << kLeafBits;

// How many aligned runs of 2^bits cover `size` points.
RK_HD int runs_in(int size, int bits) { return int((size + (int64_t(1) << bits) - 1) >> bits); }

struct Rows {
  int begin, size;

  RK_HD int end() const { return begin + size; }

  // A node's children: the lower takes the largest power of two that leaves some for the upper.
  RK_HD Rows lower() const {
#ifdef __CUDA_ARCH__
    return {begin, 1 << (31 - __clz(size - 1))};
#else
    return {begin, int(std::bit_floor(unsigned(size - 1)))};
#endif
  }
  RK_HD Rows upper() const { return {lower().end(), size - lower().size}; }

  RK_HD int sample(int k) const { return begin + int(golden_ratio_sample(k, size)); }
};

struct Clouds {
  const int* ends;  // the running totals of their sizes, or null if all have the largest size
  int count, total, largest;

  RK_HD int begin(int cloud) const { return !ends ? cloud * largest : cloud ? ends[cloud - 1] : 0; }
  RK_HD Rows rows(int cloud) const { return {begin(cloud), ends ? ends[cloud] - begin(cloud) : largest}; }
  RK_HD int owner(int row) const { return ends ? upper_bound(ends, count - 1, row) : row / largest; }

  // The runs of 2^bits points of all clouds share one array. A spare place for each cloud allows for its
  // last, partial run, so where a cloud's runs start needs no table.
  RK_HD int first_run(int cloud, int bits) const { return int(int64_t(begin(cloud)) >> bits) + cloud; }
  RK_HD int runs(int bits) const { return int(int64_t(total) >> bits) + count; }
  RK_HD int run_owner(int run, int bits) const {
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
