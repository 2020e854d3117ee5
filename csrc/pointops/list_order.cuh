// A cache-friendly order for grouping: neighbour lists that index the same rows are processed close in time.
//
// A table that is far larger than the cache would be read from memory again for almost every entry. But lists
// that share their lowest row share many others too, as in MinHash. So the lists are sorted by that row,
// which also keeps whatever order they had in space. No result depends on this order.
#pragma once

#include "core/radix_sort.cuh"
#include "pointops/op.h"

namespace rk::pointops::cuda {

// A range check of the indices, inside a kernel that reads every entry. All threads of a block call flush().
struct RangeCheck {
  int min_index;
  int* out_of_range;  // set if any entry is; null for no check
  bool failed = false;

  __device__ void add(const Grouping& op, int entry) { failed |= entry < min_index || entry >= op.rows; }
  __device__ void flush() const {
    if (__syncthreads_or(failed) && threadIdx.x == 0 && out_of_range) *out_of_range = 1;
  }
};

class ListOrder {
 public:
  static bool is_worthwhile(const Device& device, const Grouping& op);

  ListOrder(Arena& arena, const Grouping& op);

  // Call these in turn. The first reads every entry, and the second returns the lists in order.
  void find_min_rows(const Stream& stream, const RangeCheck& check) const;
  const int* sort(const Stream& stream) const;

 private:
  Grouping op_;
  int lists_;  // of all tables
  uint32_t* min_rows_;
  KeyIdArrays sorted_;
  CudaRadixSort sort_;
};

}  // namespace rk::pointops::cuda
