// The radix sort on the CPU (see radix_sort.h): each thread histograms and then scatters its own part of the
// keys.
#pragma once

#include "core/radix_sort.h"
#include "core/threads.h"

namespace rk {

class CpuRadixSort {
 public:
  CpuRadixSort(Arena& arena, int count, int low_bit, int bits, KeyIdArrays result)
      : count_(count),
        digits_(low_bit, bits, kMaxDigitBits),
        buffers_(arena, count, digits_, result),
        offsets_(arena.allocate<int>(size_t(parts_for(count, kMaxParts)) << digits_.width)) {}

  KeyIdArrays input() const { return buffers_.input; }

  // Sorts, and returns the number of keys that were not dropped.
  int run(int threads, bool implicit_ids) const {
    int count = count_;
    for (int pass = 0; pass < digits_.count; ++pass) {
      count =
          scatter_pass(threads, count, pass, buffers_.source(pass, implicit_ids), buffers_.destination(pass));
    }
    return count;
  }

 private:
  static constexpr int kMaxDigitBits = 12, kMinPartSize = 1 << 15, kMaxParts = 64;

  static int parts_for(int count, int threads) {
    return clamp(count / kMinPartSize, 1, vmin(threads, kMaxParts));
  }

  int scatter_pass(int threads, int count, int pass, KeyIdArrays from, KeyIdArrays to) const {
    const int parts = parts_for(count, threads), values = 1 << digits_.width;
    const auto for_each_key = [&](auto visit) {
      parallel_for(threads, parts, [&](int part) {
        const RadixDigits digits = digits_;
        int* offsets = offsets_ + part * values;
        const int end = int64_t(count) * (part + 1) / parts;
        for (int i = int64_t(count) * part / parts; i < end; ++i) {
          if (from.keys[i] != kDroppedKey) visit(i, offsets[digits.extract(from.keys[i], pass)]++);
        }
      });
    };
    std::fill_n(offsets_, parts * values, 0);
    for_each_key([](int, int) {});
    int kept = 0;
    for (int digit = 0; digit < values; ++digit) {
      for (int part = 0; part < parts; ++part) {
        int& index = offsets_[part * values + digit];
        index = std::exchange(kept, kept + index);
      }
    }
    for_each_key(
        [&](int i, int index) { to.keys[index] = from.keys[i], to.ids[index] = from.ids ? from.ids[i] : i; });
    return kept;
  }

  int count_;
  RadixDigits digits_;
  DoubleBuffer buffers_;
  int* offsets_;
};

}  // namespace rk
