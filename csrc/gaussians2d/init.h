// What prepares a fit of 2D Gaussians: spawning them on sampled pixels, the layout and order in which the fit
// stores them, and its subpixel targets.
#pragma once

#include "core/runner.h"
#include "gaussians2d/subpixel.h"

namespace rk::gaussians2d {

struct InitConfig {
  float overlap;  // a new Gaussian's sigma over the local spacing of the new ones, before clamping
  float min_sigma, max_sigma;
  float color_gain;  // its colour over its pixel's value, unless overlapping Gaussians would overshoot
};

// Spawns isotropic Gaussians on `pixels`. Together they render no more than `values` there.
struct SpawnTask {
  const int* pixels;
  const float* sample_density;  // new Gaussians per pixel, at each of those
  const float* values;          // (channels, height, width)
  int count, channels, width, height;
  InitConfig config;
  float* gaussians;  // (count, 5 + channels), as in fit_math.h
};

// Computes the sort keys for storing Gaussians. In their order, neighbours in memory share cached pixels, and
// runs of one height make the CPU's branches predictable.
struct StorageKeys {
  const float* gaussians;
  int count, columns;
  float cutoff;
  int* keys;
};

// Converts a model's arrays to a fit's packed rows, or with `unpack` the rows to the arrays.
struct PackTask {
  bool unpack;
  int count, channels;
  const float* channel_scales;  // what a packed 1 stands for
  float *means, *scales;        // (count, 2), in pixels whose centres are at +0.5
  float* angles;                // (count,), in degrees
  float* colors;                // (count, channels)
  float* gaussians;             // (count, 5 + channels), as in fit_math.h
};

// Writes the target of a subpixel step, for a fit that goes through autograd.
struct SubpixelTarget {
  const float *image, *mask;  // (channels, height, width), and (height, width) or null
  int channels, width, height;
  Offset offset;
  SubpixelSettings settings;
  float *values, *weights;  // in the same shapes
};

template <class Backend>
struct InitKernels {
  Device device;

  void run(const SpawnTask& task) const;
  void run(const PackTask& task) const;
  void run(const StorageKeys& keys) const;
  void run(const SubpixelTarget& task) const;
};

}  // namespace rk::gaussians2d
