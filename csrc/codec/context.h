// The context of a Gaussian in a .g2d file: what the Gaussians before it, in the cells around, say of it.
//
// A recursive filter over the cells, in raster order, sums their attributes with weights that fall with
// distance. So the cost of a cell does not depend on how many Gaussians are near.
#pragma once

#include <vector>

#include "codec/logistic.h"

namespace rk::codec {

// The lanes of a Gaussian's attributes, which are features. kTint is its second channel's sign, kActivity
// and the next two are the log sizes of its later channels, and kMass is kUnit.
constexpr int kLogNorm = 0, kMinor = 1, kRatio = 2, kTint = 3, kActivity = 4, kMass = 7;
constexpr int kAngleBins = 64;

// The longer a Gaussian, the better its angle is defined. These are the three classes of its log ratio.
RK_HD int elongation(int ratio) { return (ratio >= 3 * kUnit / 4) + (ratio >= 9 * kUnit / 4); }

// For each class, a Cauchy kernel with a mass of about 2^14, centred on bin 0. It spans two half turns.
inline constexpr auto kAngleKernels = [] {
  constexpr int kSquaredWidths[] = {1024, 184, 24};  // in sixteenths
  std::array<std::array<int, 2 * kAngleBins>, 3> kernels = {};
  for (int kind = 0; kind < 3; ++kind) {
    int sum = 0;
    for (int k = 0; k < 2 * kAngleBins; ++k) {
      const int bin = k % kAngleBins, distance = bin < kAngleBins / 2 ? bin : kAngleBins - bin;
      sum += kernels[kind][k] = (1 << 24) / (kSquaredWidths[kind] + 16 * distance * distance);
    }
    for (int& tap : kernels[kind]) tap = int((int64_t(tap) << 15) / sum);
  }
  return kernels;
}();

// Weighted sums over Gaussians. The heap would not align the vectors otherwise.
struct alignas(sizeof(VInt)) Surroundings {
  VInt attributes;
  int angles[kAngleBins];  // a kernel density estimate
  int count;               // of the cell's own Gaussians
};

class Context {
 public:
  // Only a cell's first few Gaussians count, which bounds the sums.
  static constexpr int kMaxPerCell = 4;

  explicit Context(int columns) : cells_(2 * (columns + 2)), stride_(columns + 2) {}

  // Moves on to the next cell in raster order.
  void enter_cell(int column, int row) {
    here_ = &cells_[row % 2 * stride_ + column + 1], above_ = &cells_[(row + 1) % 2 * stride_ + column + 1];
    const auto filter = [](auto left, auto up_left, auto up, auto up_right) {
      return (8 * left + up_left + 6 * up + 6 * up_right) >> 5;
    };
    here_->attributes =
        filter(here_[-1].attributes, above_[-1].attributes, above_[0].attributes, above_[1].attributes);
#pragma omp simd
    for (int k = 0; k < kAngleBins; ++k)
      here_->angles[k] =
          filter(here_[-1].angles[k], above_[-1].angles[k], above_[0].angles[k], above_[1].angles[k]);
    here_->count = 0;
  }

  // Records a Gaussian of the present cell, whose angle is in this bin.
  void add(VInt attributes, int angle_bin) {
    total_ += attributes - mean();
    if (here_->count == kMaxPerCell) return;
    ++here_->count;
    here_->attributes += attributes;
    const int ratio = attributes[kRatio];
    const int* kernel = kAngleKernels[elongation(ratio)].data() + kAngleBins - angle_bin;
#pragma omp simd
    for (int k = 0; k < kAngleBins; ++k) here_->angles[k] += ratio * kernel[k] >> kFeatureBits;
  }

  // The moving average of all the attributes so far.
  VInt mean() const { return total_ >> 7; }

  // How far the attributes nearby are from that. With few neighbours it shrinks to zero.
  VInt deviation() const {
    const VInt sums = here_->attributes;
    return (sums - (mean() * sums[kMass] >> kFeatureBits)) * (kUnit * kUnit / (sums[kMass] + kUnit / 4)) >>
           kFeatureBits;
  }

  // The log density of the Gaussians nearby.
  int crowding() const { return log_feature(here_->attributes[kMass] + kUnit) - 9 * kUnit; }

  int count_left() const { return here_[-1].count; }
  int count_above() const { return above_->count; }
  const int* angles() const { return here_->angles; }

 private:
  std::vector<Surroundings> cells_;  // two rows, with an empty cell at both ends
  int stride_;
  Surroundings *here_ = nullptr, *above_ = nullptr;
  VInt total_ = VInt{2 * kUnit, kUnit / 2, kUnit, 0, 0, 0, 0, kUnit} << 7;
};

// An angle, under a mixture of the density nearby and the histogram of all so far.
class AngleModel {
 public:
  AngleModel() { std::fill_n(histogram_, kAngleBins, kPrior); }

  // Bin 0 is centred on the x axis.
  static int bin_of(int index, int angles) {
    return (2 * index * kAngleBins + angles) / (2 * angles) % kAngleBins;
  }

  // Codes one of `angles`, by bisection down to a bin's width.
  template <class Coder>
  int code(Coder& coder, int index, int angles, const int* nearby, int ratio) {
    if (angles == 1) return 0;
    constexpr int kHistogramMass[] = {128, 64, 4};  // times 2^10, by elongation
    const int scale = (kHistogramMass[elongation(ratio)] << 18) / total_;
    int cumulative[kAngleBins + 2] = {};
    for (int k = 0; k < kAngleBins; ++k)
      cumulative[k + 1] = cumulative[k] + nearby[k] + (histogram_[k] * scale >> 8) + 1;
    cumulative[kAngleBins + 1] = cumulative[kAngleBins] + cumulative[1];

    // The mass below the lower edge of an angle's interval. Angle 0's edge is angle `angles`'s, a half turn
    // before.
    const auto mass_below = [&](int angle) {
      const int edge = (2 * angle - 1) * (kAngleBins * kUnit / 2) / angles + kUnit / 2,
                bin = edge >> kFeatureBits;
      return int64_t(cumulative[bin]) * kUnit +
             int64_t(cumulative[bin + 1] - cumulative[bin]) * (edge % kUnit);
    };
    int begin = 0, end = angles;
    int64_t high = mass_below(angles), low = high - int64_t(cumulative[kAngleBins]) * kUnit;
    while (end - begin > 1 && (end - begin) * kAngleBins > angles) {
      const int middle = (begin + end) / 2;
      const int64_t mass = mass_below(middle), probability = (high - mass) * kCertain / (high - low);
      const bool upper = coder.bit(index >= middle, int(clamp<int64_t>(probability, 16, kCertain - 16)));
      begin = upper ? middle : begin, low = upper ? mass : low;
      end = upper ? end : middle, high = upper ? high : mass;
    }
    index = begin + coder.uniform(index - begin, end - begin);
    if (angles >= kMinAngles) count(bin_of(index, angles));
    return index;
  }

 private:
  // The histogram leaves out the coarsest angles, and is halved whenever it is full.
  static constexpr int kPrior = 4, kMinAngles = 16, kMaxTotal = 512;

  void count(int bin) {
    ++histogram_[bin];
    if (++total_ < kMaxTotal) return;
    total_ = 0;
    for (int& count : histogram_) total_ += count = (count + kPrior) / 2;
  }

  int histogram_[kAngleBins], total_ = kAngleBins * kPrior;
};

}  // namespace rk::codec
