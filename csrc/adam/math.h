// Fused Adam optimiser: one step of all an object's arrays in one pass, on any number type of core/real.h.
//
// The arrays hold activated values, which is what the ops read. Adam works on their inverse activation
// (logarithm or logit). The chain rule into that space, and the way back out of it, are part of the step, so
// there is no pass for activations and no second copy of the parameters.
#pragma once

#include "core/real.h"

namespace rk::adam {

// A group starts at a multiple of kAlignment floats, and its learning rates repeat every kLrPeriod floats.
constexpr int kAlignment = 8, kLrPeriod = 4, kMaxGroups = 8;
constexpr float kEpsilon = 1e-15f;

enum class Activation { kIdentity, kExp, kSigmoid };

// One array of parameters, with its own learning rates and clamp. It starts where the previous group ends.
struct ParamGroup {
  size_t end;
  Activation activation;
  float lrs[kLrPeriod];
  float min_value, max_value;
  float l1_weight;  // the loss gains this times each parameter, on top of the given gradient
};

// The buffers and hyperparameters that all parameter groups share.
struct AdamState {
  float *params, *exp_avg, *exp_avg_sq;
  const float* grads;
  const float* skip;  // unless this is zero, nothing changes
  int* steps_taken;   // counts the steps that were not skipped
  float grad_scale, beta1, beta2;

  // Updates one parameter and its moments `m1` and `m2`. A gradient that is not finite, or whose square would
  // not be, counts as zero.
  template <class T>
  RK_HD void update(const ParamGroup& group, T lr, T grad_activated, T& param, T& m1, T& m2) const {
    constexpr float kMaxGradient = 1e18f;
    T grad = grad_activated * grad_scale + group.l1_weight;
    if (group.activation == Activation::kExp) grad *= param;
    if (group.activation == Activation::kSigmoid) grad *= param * (1.f - param);
    grad = vabs(grad) < kMaxGradient ? grad : T{};
    m1 = beta1 * m1 + (1 - beta1) * grad;
    m2 = beta2 * m2 + (1 - beta2) * grad * grad;
    const T delta = -lr * m1 / (vsqrt(m2) + kEpsilon);
    T updated = param + delta;
    if (group.activation != Activation::kIdentity) updated = param * vexp2(delta * (1 / kLn2));
    if (group.activation == Activation::kSigmoid) updated /= updated + (1.f - param);
    param = clamp(updated, broadcast<T>(group.min_value), broadcast<T>(group.max_value));
  }
};

// One group's part of a step, fused into the kernel that computes its gradient. `params` is null for none.
struct GroupStep : AdamState {
  ParamGroup group;
};

// One optimiser step of all the groups, with bias correction folded into their learning rates.
struct Step : AdamState {
  int num_groups;
  ParamGroup groups[kMaxGroups];

  RK_HD size_t size() const { return groups[num_groups - 1].end; }

  // Removes the last group from this step and returns it, provided that it starts at `first` and that others
  // remain. Otherwise the result is empty.
  GroupStep split_off(const float* first) {
    const size_t begin = num_groups > 1 ? groups[num_groups - 2].end : 0;
    if (num_groups < 2 || params + begin != first) return {};
    GroupStep last = {*this, groups[--num_groups]};
    last.params += begin, last.exp_avg += begin, last.exp_avg_sq += begin;
    return last;
  }
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const Step& step) const;
};

}  // namespace rk::adam
