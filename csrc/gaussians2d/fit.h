// The fused fit of 2D Gaussians to an image: render, squared error, gradient and Adam, looped in native code.
#pragma once

#include <memory>
#include <optional>

#include "gaussians2d/rate_math.h"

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
  int* frozen;  // (count): whether each has been rounded to the lattice. Null unless the fit has a rate.
  int count;
  int step;  // steps since the moments were zero
};

// What varies from step to step.
struct StepPlan {
  float lr_scale;
  Offset subpixel;           // unless zero, a subpixel step follows, at this offset
  float rounding_tolerance;  // unless zero, Gaussians that come this near to the lattice are rounded to it
};

class Fitter {
 public:
  virtual ~Fitter() = default;

  // Adopts the state and renders it.
  virtual void load(const Device& device, const FitState& state) = 0;

  virtual void run_steps(const Device& device, const StepPlan* plans, int steps) = 0;

  // Writes the render minus the target, as (channels, height, width).
  virtual void residual(const Device& device, float* out) = 0;
};

// A fitter takes its workspace, for up to `capacity` Gaussians, from the arena, and touches none of it before
// load(). With a `rate`, it takes the rate-aware steps of rate_math.h.
template <class Backend>
struct FitKernels {
  Device device;

  std::unique_ptr<Fitter> make_fitter(Arena& arena, const FitTarget& target, const FitSettings& settings,
                                      const std::optional<RateSettings>& rate, int capacity) const;
};

}  // namespace rk::gaussians2d
