// The fused fit: render, squared error, gradient and Adam, looped in native code.
#pragma once

#include <memory>

#include "gaussians2d/fit_math.h"

namespace rk::gaussians2d {

struct FitTarget {
  const float* values;   // (channels, height, width), at most 1 in size
  const float* weights;  // (height, width), or null
  int channels, width, height;
  bool deep;  // detail far below the peak matters, so CUDA must keep 32 bits a channel

  RK_HD int64_t pixels() const { return int64_t(width) * height; }
};

// All that a checkpoint needs to go on bit for bit. Python owns the arrays.
struct FitState {
  float* gaussians;   // (count, 5 + channels): Gaussian<C>
  float* moments;     // (2, count, 5 + channels): Adam's means, then its squares
  int* size_classes;  // (count): how CUDA shares the Gaussians among its threads
  int count;
  int step;  // taken since the moments were at rest
};

class Fitter {
 public:
  virtual ~Fitter() = default;

  // Adopts the state and draws it.
  virtual void load(const Device& device, const FitState& state) = 0;

  // A step for each gain, which scales the learning rates.
  virtual void advance(const Device& device, const float* gains, int steps) = 0;

  // Render minus target, as (channels, height, width).
  virtual void residual(const Device& device, float* out) = 0;
};

// A fitter takes its workspace, for up to `capacity` Gaussians, from the arena, and touches none of it before
// load().
template <class Backend>
struct FitKernels {
  Device device;

  std::unique_ptr<Fitter> make_fitter(Arena& arena, const FitTarget& target, const FitSettings& settings,
                                      int capacity) const;
};

}  // namespace rk::gaussians2d
