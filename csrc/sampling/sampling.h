// Stratified sampling of pixels from a density, by inverting its CDF. Fits put new primitives there.
//
// The samples are equal steps of probability mass apart along a space-filling curve (systematic sampling), so
// they have none of the clumps of independent ones. The masses are integers, whose sums depend on neither the
// device's timing nor the thread count.
#pragma once

#include "core/runner.h"

namespace rk::sampling {

constexpr int kCappingRounds = 4;

// The length of `BuildPdf::totals`.
constexpr int kNumTotals = kCappingRounds + 1;

// Computes a sampling density, from 0 to 1, from an image's error.
struct ErrorDensity {
  const float *residual, *target;  // (channels, pixels), in units of the target's peak
  int channels, pixels;
  float highlight_level;  // errors under brighter highlights count less, or they would take every sample
  float* density;
};

// Builds the unnormalised integer PDF: the mass of each pixel, in the order of the curve.
struct BuildPdf {
  const float* density;  // from 0 to 1
  const int* curve;      // the pixel indices, in the order of the curve
  int pixels, num_samples;
  int64_t *pdf, *totals;  // `totals` is scratch
};

// Takes one sample from each of `num_samples` strata of equal mass.
struct InverseCdfSample {
  const int64_t* cdf;  // the inclusive prefix sum of the PDF
  const int* curve;
  int pixels, num_samples;
  double offset;          // from 0 to 1: where each sample lies in its stratum
  int* samples;           // pixel indices
  float* sample_density;  // the expected samples per pixel, at each sample
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const ErrorDensity& task) const;
  void run(const BuildPdf& task) const;
  void run(const InverseCdfSample& task) const;
};

}  // namespace rk::sampling
