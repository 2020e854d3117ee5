// Adaptive models of binary decisions, by online logistic regression in integers, and the binarisations of
// numbers into such decisions. A model starts from zero, so the format has no trained weights.
#pragma once

#include <array>

#include "codec/fixed_point.h"
#include "codec/range_coder.h"
#include "core/simd.h"

namespace rk::codec {

// Features and logits have this many bits after the point, and weights twice as many.
constexpr int kFeatureBits = 8, kUnit = 1 << kFeatureBits;
constexpr int kMaxLogit = 12 * kUnit, kMaxFeature = 8 * kUnit, kMaxWeight = 8 << 2 * kFeatureBits;

// log2 of a positive integer, as a feature.
RK_HD int log_feature(uint64_t value) { return fixed_log2(value) >> (kFractionBits - kFeatureBits); }

RK_HD VInt clamp_lanes(VInt value, int limit) { return clamp(value, VInt{} - limit, VInt{} + limit); }

// The probability for each logit, in base 2, from -kMaxLogit up.
inline constexpr auto kSigmoid = [] {
  std::array<uint16_t, 2 * kMaxLogit + 1> table = {};
  for (int k = 0; k <= 2 * kMaxLogit; ++k) {
    const int64_t odds = fixed_exp2(24 * kOne + (k - kMaxLogit) * (kOne / kUnit));
    table[k] = uint16_t(odds * kCertain / (odds + (1 << 24)));
  }
  return table;
}();

// A model's learning rate after each number of bits. It falls about as their square root.
inline constexpr auto kLearningRate = [] {
  std::array<uint16_t, 4096> table = {};
  for (int k = 0; k < int(table.size()); ++k)
    table[k] = uint16_t(fixed_exp2(12 * kOne - fixed_log2(k + 128) * 7 / 16));
  return table;
}();

// The inputs of a BitModel: a constant, and up to seven features.
template <class... Values>
RK_HD VInt features(Values... values) {
  return clamp_lanes(VInt{kUnit, values...}, kMaxFeature);
}

class BitModel {
 public:
  // Codes a bit, and takes a step of gradient descent on its cost. `offset` is added to the logit.
  template <class Coder>
  bool code(Coder& coder, bool bit, VInt x, int offset = 0) {
    const VInt terms = (weights_ >> 4) * x;
    int sum = 0;
    for (int k = 0; k < kLanes; ++k) sum += terms[k];
    const int probability = kSigmoid[kMaxLogit + clamp((sum >> 12) + offset, -kMaxLogit, kMaxLogit)];
    bit = coder.bit(bit, probability);
    const int step = ((bit * kCertain - probability) >> 3) * kLearningRate[seen_] >> 8;
    weights_ = clamp_lanes(weights_ + ((x * step + 128) >> 8), kMaxWeight);
    seen_ += seen_ + 1 < int(kLearningRate.size());
    return bit;
  }

 private:
  VInt weights_ = {};
  int seen_ = 0;
};

// A number from 0 to kMaxAmplitude, in an Elias gamma code: its bit length in unary, then the bits below the
// leading one. The first of those is modelled.
class MagnitudeModel {
 public:
  static constexpr int kMaxLength = 20;

  template <class Coder>
  int code(Coder& coder, int value, VInt x) {
    int length = 0;
    while (length < kMaxLength && longer_[vmin(length, kModelled - 1)].code(coder, value >> length, x))
      ++length;
    if (length < 2) return length;
    const int rest = length - 2,
              top = 2 + upper_[vmin(rest, kModelled - 1)].code(coder, value >> rest & 1, x);
    return top << rest | coder.uniform(value & ((1 << rest) - 1), 1 << rest);
  }

 private:
  static constexpr int kModelled = 8;
  BitModel longer_[kModelled], upper_[kModelled];
};

// A multiple of a step that differs from one value to the next. The decisions are at fixed values, so that
// each means the same for any step: the octave in unary, then its half, then uniformly within that.
class SizeModel {
 public:
  // The index is at most `last`, and `step` is in fixed-point octaves.
  template <class Coder>
  int code(Coder& coder, int index, int last, int step, VInt x) {
    const auto first_from = [&](int value) { return vmin((value + step / 2) / step, last + 1); };
    if (last == 0 || zero_.code(coder, index == 0, x, log_feature(step) - 12 * kUnit)) return 0;
    int octave = 0, begin = 1, end;
    for (;; ++octave, begin = end) {
      end = vmax(first_from((octave + 1) * kOne), begin);
      if (end > last) break;
      if (end == begin) continue;
      const int width = log_feature((end - begin) * step) - kFractionBits * kUnit;
      if (within_[vmin(octave, kModelled - 1)].code(coder, index < end, x, width)) break;
    }
    if (end - begin > 1) {
      const int middle = (begin + end) / 2, odds = log_feature(end - middle) - log_feature(middle - begin);
      (upper_[vmin(octave, kModelled - 1)].code(coder, index >= middle, x, odds) ? begin : end) = middle;
    }
    return begin + coder.uniform(index - begin, end - begin);
  }

 private:
  static constexpr int kModelled = 5;
  BitModel zero_, within_[kModelled], upper_[kModelled];
};

}  // namespace rk::codec
