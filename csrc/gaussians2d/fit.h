// The fused fit of 2D Gaussians to an image: render, squared error, gradient and Adam, looped in native code.
#pragma once

#include <memory>

#include "gaussians2d/fit_math.h"

namespace rk::gaussians2d {

struct FitTarget {
  const float* values;   // (channels, height, width), at most 1 in magnitude
  const float* weights;  // (height, width), or null
  int channels, width, height;
  bool high_precision;  // detail far below the peak matters, so CUDA must keep 32 bits a channel

  RK_HD int64_t pixels() const { return int64_t(width) * height; }
};

// All that a checkpoint needs to resume bit for bit. Python owns the arrays.
struct FitState {
  float* gaussians;   // (count, 5 + channels): Gaussian<C>
  float* moments;     // (2, count, 5 + channels): Adam's exp_avg, then its exp_avg_sq
  int* size_classes;  // (count): each picks its Gaussian's CUDA thread group
  int count;
  int step;  // steps since the moments were zero
};

class Fitter {
 public:
  virtual ~Fitter() = default;

  // Adopts the state and renders it.
  virtual void load(const Device& device, const FitState& state) = 0;

  // Takes `steps` steps, each with its own factor on the learning rates.
  virtual void run_steps(const Device& device, const float* lr_scales, int steps) = 0;

  // Writes the render minus the target, as (channels, height, width).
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
