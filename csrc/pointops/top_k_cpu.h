// The smallest keys that a search has met, on the CPU.
#pragma once

#include <algorithm>
#include <bit>

#include "core/simd.h"
#include "pointops/math.h"

namespace rk::pointops::cpu {

// The `size` smallest keys from `min_key` on, sorted. An insertion has no branch to mispredict: each slot
// takes the new key, clamped between its own and the one before. A key's bits, read as a double, order as it
// does, and doubles have vector minima. Consecutive slots lie in consecutive vectors, so only the first
// vector needs a shuffle.
class TopK {
 public:
  // A larger k takes several searches, each for the keys after the last one found.
  static constexpr int kMaxSize = 128;

  TopK(int size, Key min_key)
      : vectors_(ceil_div(size, kWidth)), last_index_(storage_index(size - 1)), min_key_(min_key) {
    std::fill_n(keys_, vectors_, Doubles{} + std::bit_cast<double>(kNoNeighbor));
  }

  Key found(int slot) const { return key_at(storage_index(slot)); }
  Key worst() const { return worst_; }

  // Adds key_of(k) for each bit k of `candidates`. None may have a NaN for its distance.
  template <class KeyOf>
  RK_HD void add(unsigned candidates, KeyOf key_of) {
    for_each_bit(candidates, [&](int k) {
      const Key key = key_of(k);
      insert(key >= min_key_ ? key : kNoNeighbor);
    });
    worst_ = key_at(last_index_);
  }

 private:
  static constexpr int kWidth = 4;
  using Doubles = double __attribute__((vector_size(kWidth * sizeof(double))));

  // Where a slot is stored, for key_at().
  int storage_index(int slot) const { return slot % vectors_ * kWidth + slot / vectors_; }
  Key key_at(int index) const {
    return std::bit_cast<Key>(keys_[unsigned(index) / kWidth][unsigned(index) % kWidth]);
  }

  RK_HD void insert(Key key) {
    const double bits = std::bit_cast<double>(key);
    const Doubles added = {bits, bits, bits, bits}, last = keys_[vectors_ - 1];
    Doubles before = {0, last[0], last[1], last[2]};
    for (int k = 0; k < vectors_; ++k) {
      const Doubles own = keys_[k];
      keys_[k] = vmin(own, vmax(before, added)), before = own;
    }
  }

  const int vectors_, last_index_;
  const Key min_key_;
  Key worst_ = kNoNeighbor;
  Doubles keys_[kMaxSize / kWidth];
};

}  // namespace rk::pointops::cpu
