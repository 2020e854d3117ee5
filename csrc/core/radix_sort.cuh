// The sort of radix_sort.h on the GPU. Unlike CUB's, it takes one launch in all, has its digits
// counted by the kernel that makes the keys, and needs no count on the host of the items that are kept.
#pragma once

#include "core/launch.cuh"
#include "core/radix_sort.h"

namespace rk {

constexpr int kDigitBits = 8, kDigitValues = 1 << kDigitBits, kMostDigits = 32 / kDigitBits;

// What the sort's blocks share.
struct SortLedger {
  int counts[kMostDigits][kDigitValues];
  int blocks_begun, blocks_done[kMostDigits];
  int unused;  // how many places at the end of the input hold nothing, if the caller says so
  int kept;    // once the sort has run
  int ticket;  // these two are for the caller's kernels, and start at zero with the rest
  unsigned long long total;
};

// Enough to fill a GPU. More blocks of a kernel that counts digits would only hand in more counts.
constexpr int kCountingThreads = 1 << 17;

// Counts a block's keys, in shared memory. All its threads call clear() and hand_in().
class DigitCounter {
 public:
  __device__ void clear() {
    for (int k = threadIdx.x; k < kMostDigits * kDigitValues; k += blockDim.x) counts_[k] = 0;
    __syncthreads();
  }

  __device__ void add(const Digits& digits, uint32_t key) {
    if (key == kDropped) return;
    for (int pass = 0; pass < digits.count; ++pass)
      atomicAdd(&counts_[pass * kDigitValues + digits.of(key, pass)], 1);
  }

  __device__ void hand_in(SortLedger* ledger) {
    __syncthreads();
    for (int k = threadIdx.x; k < kMostDigits * kDigitValues; k += blockDim.x) {
      if (counts_[k]) atomicAdd(&ledger->counts[k / kDigitValues][k % kDigitValues], counts_[k]);
    }
  }

 private:
  int counts_[kMostDigits * kDigitValues];
};

// Call clear(), fill input() in a kernel that has a DigitCounter, and call run().
class CudaSort {
 public:
  // `extra_words` more are cleared with the ledger, for the caller.
  CudaSort(Arena& arena, int count, int low_bit, int bits, KeyedItems result, int extra_words = 0);

  KeyedItems input() const { return arrays_.input; }
  void clear(const Stream& stream) const;
  void run(const Stream& stream, bool numbered) const;

  const Digits digits;

 private:
  int count_, blocks_;
  SortArrays arrays_;

 public:
  SortLedger* const ledger;
  uint32_t* const extra;

 private:
  uint32_t* reports_;
};

}  // namespace rk
