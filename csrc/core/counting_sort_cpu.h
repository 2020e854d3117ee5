// Stable counting sort by small integer keys, on the CPU. Stability gives lists a fixed order, and so makes
// sums over them deterministic.
#pragma once

#include <algorithm>

#include "core/common.h"

namespace rk {

// Sorts indices by key: bucket k ends up in order[starts[k]] to order[starts[k + 1] - 1].
class CpuCountingSort {
 public:
  CpuCountingSort(Arena& arena, int buckets)
      : starts(arena.allocate<int>(size_t(buckets) + 2)), buckets_(buckets) {}

  void sort(const int* keys, int count, int* order) const {
    std::fill_n(starts, buckets_ + 2, 0);
    for (int i = 0; i < count; ++i) ++starts[keys[i] + 2];
    for (int k = 2; k < buckets_ + 2; ++k) starts[k] += starts[k - 1];
    // starts[k + 1] is where bucket k begins. Filling the bucket moves it to where k + 1 begins.
    for (int i = 0; i < count; ++i) order[starts[keys[i] + 1]++] = i;
  }

  int* const starts;

 private:
  int buckets_;
};

}  // namespace rk
