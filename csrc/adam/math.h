// Fused Adam optimiser: one step of many arrays in one pass, on any number type of core/real.h.
//
// The arrays hold activated values, which is what the ops read. Adam works on their inverse activation
// (logarithm or logit). The chain rule into that space, and the way back out of it, are part of the step, so
// there is no pass for activations and no second copy of the parameters.
#pragma once

#include <algorithm>
#include <vector>

#include "core/real.h"

namespace rk::adam {

// A group starts at a multiple of this many floats.
constexpr int kAlignment = 8;

constexpr float kSmoothL1Beta = 0.01f;

enum class Activation { kIdentity, kExp, kSigmoid };

// One array of parameters, with its own learning rate and clamp.
struct ParamGroup {
  size_t begin, end;
  const float* lr_scales;   // a factor on `lr` for each parameter, from `begin` on; null for none
  const float* min_values;  // likewise, a bound that replaces `min_value`
  Activation activation;
  bool sparse;  // whether a parameter whose gradient is zero keeps its value and its moments
  float lr;
  float min_value, max_value;  // a parameter that starts outside them only gets no further out
  float l1_weight;             // the loss gains this times each parameter, on top of the given gradient
  float smooth_l1_weight;      // and this times its smooth L1 loss (PyTorch), with kSmoothL1Beta
};

// The buffers and hyperparameters that all parameter groups share.
struct AdamState {
  float *params, *exp_avg, *exp_avg_sq;
  const float* grads;
  const float* skip;  // unless this is zero, nothing changes
  int* steps_taken;   // counts the steps that were not skipped; may be null
  float grad_scale, beta1, beta2, epsilon;

  // Updates one parameter and its moments `m1` and `m2`. A gradient that is not finite, or whose square would
  // not be, counts as zero.
  template <class T>
  RK_HD void update(const ParamGroup& group, T lr, T min_value, T grad_activated, T& param, T& m1,
                    T& m2) const {
    const T old_param = param, old_m1 = m1, old_m2 = m2;
    // A sigmoid steps from within this range: nearer to 1, float32 would round its steps away.
    constexpr float kMaxGradient = 1e18f, kMinSigmoid = 1e-6f, kMaxSigmoid = 0.9999f;
    const bool is_sigmoid = group.activation == Activation::kSigmoid;
    T value = param, grad = grad_activated * grad_scale + group.l1_weight;
    if (group.smooth_l1_weight != 0.f)
      grad +=
          group.smooth_l1_weight * clamp(param * (1 / kSmoothL1Beta), broadcast<T>(-1.f), broadcast<T>(1.f));
    if (is_sigmoid) value = clamp(value, broadcast<T>(kMinSigmoid), broadcast<T>(kMaxSigmoid));
    if (group.activation == Activation::kExp) grad *= value;
    if (is_sigmoid) grad *= value * (1.f - value);
    grad = vabs(grad) < kMaxGradient ? grad : T{};
    m1 = beta1 * m1 + (1 - beta1) * grad;
    m2 = beta2 * m2 + (1 - beta2) * grad * grad;
    const T delta = -lr * m1 / (vsqrt(m2) + epsilon);
    T updated = value + delta;
    if (group.activation != Activation::kIdentity) updated = value * vexp2(delta * (1 / kLn2));
    if (is_sigmoid) {
      updated /= updated + (1.f - value);
      // The range above must not move a parameter against its step.
      updated = delta <= 0.f ? vmin(updated, param) : updated;
      updated = delta >= 0.f ? vmax(updated, param) : updated;
    }
    param = clamp(updated, vmin(param, min_value), vmax(param, broadcast<T>(group.max_value)));
    if (group.sparse) {
      const auto is_zero = grad_activated == 0.f;
      param = is_zero ? old_param : param, m1 = is_zero ? old_m1 : m1, m2 = is_zero ? old_m2 : m2;
    }
  }
};

// A plain group's part of a step, fused into the kernel that computes its gradient. `params` is null for
// none.
struct GroupStep : AdamState {
  float lr;

  // Whether a group is sparse, with one learning rate and no activation, clamp or penalty.
  static bool is_plain(const ParamGroup& group) {
    return group.sparse && group.activation == Activation::kIdentity && !group.lr_scales &&
           !group.min_values && group.min_value == -INFINITY && group.max_value == INFINITY &&
           group.l1_weight == 0.f && group.smooth_l1_weight == 0.f;
  }

  template <class T>
  RK_HD void update_plain(T grad, T& param, T& m1, T& m2) const {
    const ParamGroup group = {.sparse = true, .max_value = INFINITY};
    update(group, broadcast<T>(lr), broadcast<T>(-INFINITY), grad, param, m1, m2);
  }
};

// The adjacent groups that one kernel launch updates.
struct GroupBatch : AdamState {
  static constexpr int kCapacity = 16;

  int num_groups;
  ParamGroup groups[kCapacity];

  RK_HD size_t begin() const { return groups[0].begin; }
  RK_HD size_t end() const { return groups[num_groups - 1].end; }
};

// One optimiser step of any number of groups, with bias correction folded into their learning rates.
struct Step {
  AdamState state;
  std::vector<ParamGroup> groups;

  // Removes the group that starts at `first` from this step and returns it, provided that others remain and
  // that it is plain. Otherwise the result is empty.
  GroupStep split_off(const float* first) {
    const auto group = std::find_if(groups.begin(), groups.end(), [&](const ParamGroup& group) {
      return state.params + group.begin == first && group.begin < group.end && GroupStep::is_plain(group);
    });
    if (group == groups.end() || groups.size() < 2) return {};
    GroupStep step = {state, group->lr};
    step.params += group->begin, step.exp_avg += group->begin, step.exp_avg_sq += group->begin;
    groups.erase(group);
    return step;
  }
};

// A step of the visible rows of one array, without bias correction (Taming 3DGS, Mallick et al., 2024;
// gsplat: SelectiveAdam). The arrays need no alignment, and `skip` and `steps_taken` are not used.
struct SelectiveStep : AdamState {
  const uint8_t* visible;
  int rows;
  size_t row_size;
  float lr;

  template <class T>
  RK_HD void update_dense(T grad, T& param, T& m1, T& m2) const {
    const ParamGroup group = {.max_value = INFINITY};
    update(group, broadcast<T>(lr), broadcast<T>(-INFINITY), grad, param, m1, m2);
  }

  RK_HD void update_at(size_t at) const {
    float param = params[at], m1 = exp_avg[at], m2 = exp_avg_sq[at];
    update_dense(grads[at], param, m1, m2);
    params[at] = param, exp_avg[at] = m1, exp_avg_sq[at] = m2;
  }
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const GroupBatch& batch) const;
  void run(const SelectiveStep& step) const;
};

}  // namespace rk::adam
