// A stable LSD radix sort of (key, id) pairs by a range of key bits. It drops those whose key is kDroppedKey,
// so whoever makes the keys need not compact them first.
#pragma once

#include <algorithm>
#include <bit>
#include <climits>
#include <utility>

#include "core/common.h"

namespace rk {

constexpr uint32_t kDroppedKey = ~0u;

// The most keys in one sort, such that a whole block's indices past the last still fit an int.
constexpr int kMaxSortSize = INT_MAX - 0xFFFF;

// Maps a float to an unsigned key with the same order.
RK_HD uint32_t float_to_sort_key(float value) {
  const uint32_t bits = float_as_uint(value == 0.f ? 0.f : value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct KeyIdArrays {
  uint32_t* keys;
  int* ids;

  static KeyIdArrays allocate(Arena& arena, int count) {
    return {arena.allocate<uint32_t>(count), arena.allocate<int>(count)};
  }
};

// The key bits to sort by, divided into digits of equal width.
struct RadixDigits {
  int low_bit, count, width;

  RadixDigits(int low_bit, int bits, int max_width)
      : low_bit(low_bit), count(vmax(ceil_div(bits, max_width), 1)), width(ceil_div(bits, count)) {}

  RK_HD int extract(uint32_t key, int pass) const {
    return (key >> (low_bit + pass * width)) & ((1 << width) - 1);
  }
};

// The index of the first sorted key that is not under `key`.
RK_HD int lower_bound(uint32_t key, const uint32_t* sorted, int count) {
  return key ? upper_bound(sorted, count, key - 1) : 0;
}

// Ping-pong buffers, arranged so that the last pass writes `result`.
struct DoubleBuffer {
  KeyIdArrays input, other;

  DoubleBuffer(Arena& arena, int count, const RadixDigits& digits, KeyIdArrays result)
      : input(result), other(KeyIdArrays::allocate(arena, count)) {
    if (digits.count % 2) std::swap(input, other);
  }

  // The input of a pass. With `implicit_ids`, each id is its index in the input, and need not be written.
  RK_HD KeyIdArrays source(int pass, bool implicit_ids) const {
    return pass % 2 ? other : KeyIdArrays{input.keys, implicit_ids && pass == 0 ? nullptr : input.ids};
  }
  RK_HD KeyIdArrays destination(int pass) const { return pass % 2 ? input : other; }
};

}  // namespace rk
