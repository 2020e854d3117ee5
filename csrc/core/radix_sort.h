// A stable radix sort of items by some bits of their keys. It leaves out the items whose key is kDropped, so
// whoever makes the keys need not pack them first.
#pragma once

#include <algorithm>
#include <bit>
#include <climits>
#include <utility>

#include "core/common.h"

namespace rk {

constexpr uint32_t kDropped = ~0u;

// So that a whole block's places past the last item still fit an int.
constexpr int kMostSorted = INT_MAX - 0xFFFF;

// Keys in the order of the floats.
RK_HD uint32_t ordered_key(float value) {
  const uint32_t bits = bits_of(value == 0.f ? 0.f : value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct KeyedItems {
  uint32_t* keys;
  int* items;

  static KeyedItems take(Arena& arena, int count) {
    return {arena.take<uint32_t>(count), arena.take<int>(count)};
  }
};

// The bits to sort by, cut into digits of equal width.
struct Digits {
  int low_bit, count, width;

  Digits(int low_bit, int bits, int widest)
      : low_bit(low_bit), count(greater(ceil_div(bits, widest), 1)), width(ceil_div(bits, count)) {}

  RK_HD int of(uint32_t key, int pass) const {
    return (key >> (low_bit + pass * width)) & ((1 << width) - 1);
  }
};

// Where the run of a key starts among sorted keys, or would if it had any.
RK_HD int start_of(uint32_t key, const uint32_t* sorted, int count) {
  return key ? first_above(sorted, count, key - 1) : 0;
}

// Passes go back and forth between two pairs of arrays, and the last one writes `result`.
struct SortArrays {
  KeyedItems input, other;

  SortArrays(Arena& arena, int count, const Digits& digits, KeyedItems result)
      : input(result), other(KeyedItems::take(arena, count)) {
    if (digits.count % 2) std::swap(input, other);
  }

  // With `numbered`, the items are their own places in the input, and need not be written.
  RK_HD KeyedItems source(int pass, bool numbered) const {
    return pass % 2 ? other : KeyedItems{input.keys, numbered && pass == 0 ? nullptr : input.items};
  }
  RK_HD KeyedItems destination(int pass) const { return pass % 2 ? input : other; }
};

}  // namespace rk
