// The sort of radix_sort.h on the CPU: each thread counts and then moves its own part of the items.
#pragma once

#include "core/radix_sort.h"
#include "core/threads.h"

namespace rk {

class CpuSort {
 public:
  CpuSort(Arena& arena, int count, int low_bit, int bits, KeyedItems result)
      : count_(count),
        digits_(low_bit, bits, kWidestDigit),
        arrays_(arena, count, digits_, result),
        places_(arena.take<int>(size_t(parts_for(count, kMostParts)) << digits_.width)) {}

  KeyedItems input() const { return arrays_.input; }

  // Returns how many items are kept.
  int run(int threads, bool numbered) const {
    int count = count_;
    for (int pass = 0; pass < digits_.count; ++pass) {
      count = move(threads, count, pass, arrays_.source(pass, numbered), arrays_.destination(pass));
    }
    return count;
  }

 private:
  static constexpr int kWidestDigit = 12, kLeastPart = 1 << 15, kMostParts = 64;

  static int parts_for(int count, int threads) {
    return clamp(count / kLeastPart, 1, lesser(threads, kMostParts));
  }

  int move(int threads, int count, int pass, KeyedItems from, KeyedItems to) const {
    const int parts = parts_for(count, threads), values = 1 << digits_.width;
    const auto each_item = [&](auto visit) {
      parallel_for(threads, parts, [&](int part) {
        const Digits digits = digits_;
        int* places = places_ + part * values;
        const int end = int64_t(count) * (part + 1) / parts;
        for (int i = int64_t(count) * part / parts; i < end; ++i) {
          if (from.keys[i] != kDropped) visit(i, places[digits.of(from.keys[i], pass)]++);
        }
      });
    };
    std::fill_n(places_, parts * values, 0);
    each_item([](int, int) {});
    int kept = 0;
    for (int digit = 0; digit < values; ++digit) {
      for (int part = 0; part < parts; ++part) {
        int& place = places_[part * values + digit];
        place = std::exchange(kept, kept + place);
      }
    }
    each_item([&](int i, int place) {
      to.keys[place] = from.keys[i], to.items[place] = from.items ? from.items[i] : i;
    });
    return kept;
  }

  int count_;
  Digits digits_;
  SortArrays arrays_;
  int* places_;
};

}  // namespace rk
