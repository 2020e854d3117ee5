// The order and the contexts in which a slice of a .g2d file codes its Gaussians. It is written once, for the
// encoder and the decoder of range_coder.h. Any change to it, or to the models, is a new format version.
#pragma once

#include <span>

#include "codec/context.h"
#include "codec/quantizer.h"

namespace rk::codec {

template <class Coder>
class SliceCoder {
 public:
  SliceCoder(Coder& coder, const Quantizer& quantizer, int channels)
      : coder_(coder), quantizer_(quantizer), channels_(channels), context_(quantizer.columns()) {}

  // Codes the Gaussians of the cell rows from `first_row` to `end_row`, which are in raster order of their
  // cells. For the decoder `codes` starts as zeros. Returns whether the rows held that many.
  bool code(std::span<Code> codes, int first_row, int end_row) {
    auto next = codes.begin();
    for (int row = first_row; row < end_row; ++row) {
      for (int column = 0; column < quantizer_.columns(); ++column) {
        context_.enter_cell(column, row - first_row);
        previous_ = 0;
        for (rank_ = 0;; ++rank_, ++next) {
          if (next == codes.end()) return true;
          if (coder_.overrun()) return false;
          near_ = context_.deviation(), crowding_ = context_.crowding();
          if (!code_presence(next->column == column && next->row == row)) break;
          next->column = column, next->row = row;
          code_gaussian(*next);
        }
      }
    }
    return next == codes.end();
  }

 private:
  static constexpr int kRanks = 3, kPerFeature = kOne / kUnit;

  // Whether the cell has another Gaussian.
  bool code_presence(bool present) {
    const int left = context_.count_left() * kUnit / 2, above = context_.count_above() * kUnit / 2;
    const VInt x = features(crowding_, near_[kLogNorm], near_[kMinor], near_[kRatio], previous_, left, above);
    return presence_[vmin(rank_, kRanks - 1)].code(coder_, present, x);
  }

  void code_gaussian(Code& code) {
    VInt own = {};
    own[kMass] = kUnit;
    code_amplitude(code, own);

    const VInt mean = context_.mean();
    const int precision = quantizer_.precision(code), step = quantizer_.size_step(precision);
    const int last = kOctaves * kOne / step, strength = own[kLogNorm] - mean[kLogNorm];
    const int saturation =
        2 * vmin(own[kLogNorm] - log_feature(vmax(std::abs(code.amplitude[0]), 1)), +kUnit);
    code.minor = minor_.code(coder_, code.minor, last, step,
                             features(strength, near_[kMinor], near_[kLogNorm], crowding_,
                                      own[kActivity] + own[kActivity + 1], saturation, near_[kActivity]));
    own[kMinor] = code.minor * step / kPerFeature;
    code.ratio = ratio_.code(coder_, code.ratio, last - code.minor, step,
                             features(strength, own[kMinor] - mean[kMinor], near_[kRatio], near_[kLogNorm],
                                      crowding_, own[kActivity], code.minor ? 0 : kUnit));
    own[kRatio] = code.ratio * step / kPerFeature;

    const int angles = quantizer_.angles(precision, code.ratio * step);
    code.angle = angle_.code(coder_, code.angle, angles, context_.angles(), own[kRatio]);
    const Positions n =
        quantizer_.positions(precision, code.minor * step, code.ratio * step, code.angle, angles);
    code.x = coder_.uniform(code.x, n.x);
    code.y = coder_.uniform(code.y, n.y);
    context_.add(own, AngleModel::bin_of(code.angle, angles));
    previous_ = strength;
  }

  // Each channel's magnitude, and then its sign. The later signs are relative to the first.
  void code_amplitude(Code& code, VInt& own) {
    const int first = luma_.code(coder_, std::abs(code.amplitude[0]),
                                 features(near_[kLogNorm], near_[kMinor], near_[kRatio], crowding_,
                                          rank_ ? kUnit : 0, previous_, near_[kActivity]));
    const int sign = first && coder_.uniform(code.amplitude[0] < 0, 2) ? -1 : 1;
    code.amplitude[0] = sign * first;
    const int luma = log_feature(first + 1) - context_.mean()[kLogNorm],
              weakness = vmax(3 - first, 0) * kUnit;
    for (int k = 1; k < channels_; ++k) {
      const int lane = kActivity + k - 1, before = k > 1 ? own[lane - 1] : 0;
      int value = chroma_[k - 1].code(
          coder_, std::abs(code.amplitude[k]),
          features(luma, weakness, 2 * near_[lane], before, near_[kMinor], near_[kLogNorm],
                   k > 1 ? vmin(before, +kUnit) * weakness / kUnit : crowding_));
      own[lane] = log_feature(value + 1);
      const VInt x = features(k == 1 ? 4 * near_[kTint] : own[kTint]);
      if (value && chroma_sign_[k - 1].code(coder_, sign * code.amplitude[k] < 0, x)) value = -value;
      if (k == 1) own[kTint] = clamp(value, -1, 1) * kUnit;
      code.amplitude[k] = sign * value;
    }
    own[kLogNorm] = code.log_norm() / kPerFeature;
  }

  Coder& coder_;
  const Quantizer quantizer_;
  const int channels_;

  Context context_;
  VInt near_ = {};  // the context's deviation
  int crowding_ = 0;
  int rank_ = 0;      // the Gaussians before this one in its cell, which encoders sort by falling norm
  int previous_ = 0;  // the last one's log norm, over the mean

  BitModel presence_[kRanks], chroma_sign_[kMaxChannels - 1];
  MagnitudeModel luma_, chroma_[kMaxChannels - 1];
  SizeModel minor_, ratio_;
  AngleModel angle_;
};

}  // namespace rk::codec
