// The radix sort on CUDA (see radix_sort.h). Unlike CUB's, it is one launch in all, takes its digit
// histograms from the kernel that makes the keys, and needs no count on the host of the keys that are kept.
#pragma once

#include "core/launch.cuh"
#include "core/radix_sort.h"

namespace rk {

constexpr int kRadixBits = 8, kRadix = 1 << kRadixBits, kMaxDigits = 32 / kRadixBits;

// The global histograms and progress counters that the sort's blocks share.
struct LookbackState {
  int counts[kMaxDigits][kRadix];
  int blocks_started, blocks_done[kMaxDigits];
  int num_unused;  // empty slots at the end of the input; the caller may set it
  int num_kept;    // keys not dropped, once the sort has run
  int ticket;      // these two are for the caller's kernels, and start at zero with the rest
  unsigned long long total;
};

// Threads for a kernel that makes keys: enough to fill a GPU. More would only flush more histograms.
constexpr int kHistogramThreads = 1 << 17;

// A block's histogram of key digits, in shared memory. All its threads call clear() and flush().
class DigitHistogram {
 public:
  __device__ void clear() {
    for (int k = threadIdx.x; k < kMaxDigits * kRadix; k += blockDim.x) counts_[k] = 0;
    __syncthreads();
  }

  __device__ void add(const RadixDigits& digits, uint32_t key) {
    if (key == kDroppedKey) return;
    for (int pass = 0; pass < digits.count; ++pass)
      atomicAdd(&counts_[pass * kRadix + digits.extract(key, pass)], 1);
  }

  __device__ void flush(LookbackState* lookback) {
    __syncthreads();
    for (int k = threadIdx.x; k < kMaxDigits * kRadix; k += blockDim.x) {
      if (counts_[k]) atomicAdd(&lookback->counts[k / kRadix][k % kRadix], counts_[k]);
    }
  }

 private:
  int counts_[kMaxDigits * kRadix];
};

// A radix sort and its buffers. Call clear(), fill input() in a kernel that has a DigitHistogram, and call
// run().
class CudaRadixSort {
 public:
  // `extra_words` more are allocated for the caller, and cleared with the look-back state.
  CudaRadixSort(Arena& arena, int count, int low_bit, int bits, KeyIdArrays result, int extra_words = 0);

  KeyIdArrays input() const { return buffers_.input; }
  void clear(const Stream& stream) const;
  void run(const Stream& stream, bool implicit_ids) const;

  const RadixDigits digits;

 private:
  int count_, blocks_;
  DoubleBuffer buffers_;

 public:
  LookbackState* const lookback;
  uint32_t* const extra;

 private:
  uint32_t* statuses_;
};

}  // namespace rk
