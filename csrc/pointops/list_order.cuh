// An order in which to group lists of neighbours, so that those that name the same rows are close in time.
//
// A table that is far larger than the cache would be read from memory again for almost every entry. But lists
// that share their lowest row share many others too, as in MinHash. So the lists are sorted by that row,
// which also keeps whatever order they had in space. No result depends on this order.
#pragma once

#include "core/radix_sort.cuh"
#include "pointops/op.h"

namespace rk::pointops::cuda {

// For a kernel that reads every entry. All threads of a block call hand_in().
struct RangeCheck {
  int least;
  int* out_of_range;  // set if any entry is; null for no check
  bool wrong = false;

  __device__ void add(const Grouping& op, int entry) { wrong |= entry < least || entry >= op.rows; }
  __device__ void hand_in() const {
    if (__syncthreads_or(wrong) && threadIdx.x == 0 && out_of_range) *out_of_range = 1;
  }
};

class ListOrder {
 public:
  static bool pays(const Device& device, const Grouping& op);

  ListOrder(Arena& arena, const Grouping& op);

  // Call these in turn. The first reads every entry, and the second returns the lists in order.
  void survey(const Stream& stream, const RangeCheck& check) const;
  const int* sort(const Stream& stream) const;

 private:
  Grouping op_;
  int lists_;  // of all tables
  uint32_t* lowest_;
  KeyIdArrays sorted_;
  CudaRadixSort sort_;
};

}  // namespace rk::pointops::cuda
