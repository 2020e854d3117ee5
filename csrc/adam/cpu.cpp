// Fused Adam on the CPU. Threads take chunks of the parameters, and update eight floats at a time.
#include "adam/math.h"
#include "core/threads.h"

namespace rk::adam {

static_assert(kAlignment == kLanes);

template <>
void Kernels<Cpu>::run(const GroupBatch& shared) const {
  constexpr int kGrain = 1 << 15;
  if (*shared.skip != 0.f) return;
  if (shared.steps_taken) ++*shared.steps_taken;
  parallel_for(device.threads, ceil_div(shared.end() - shared.begin(), kGrain), [&](int task) {
    const AdamState state = shared;  // so that the compiler sees that no store changes it
    size_t at = shared.begin() + size_t(task) * kGrain;
    const size_t end = at + kGrain;
    for (int index = 0; index < shared.num_groups; ++index) {
      const ParamGroup group = shared.groups[index];
      for (; at < vmin(end, group.end); at += kLanes) {
        VFloat lr = broadcast<VFloat>(group.lr);
        if (group.lr_scales) lr *= load(group.lr_scales + (at - group.begin));
        const VFloat min_value = group.min_values ? load(group.min_values + (at - group.begin))
                                                  : broadcast<VFloat>(group.min_value);
        VFloat param = load(state.params + at), m1 = load(state.exp_avg + at),
               m2 = load(state.exp_avg_sq + at);
        state.update(group, lr, min_value, load(state.grads + at), param, m1, m2);
        store(state.params + at, param), store(state.exp_avg + at, m1), store(state.exp_avg_sq + at, m2);
      }
    }
  });
}

// Each run of visible rows is one range of floats, so short rows fill vectors too.
template <>
void Kernels<Cpu>::run(const SelectiveStep& shared) const {
  constexpr int kGrain = 1 << 12;
  parallel_ranges(device.threads, shared.rows, kGrain, [&](int row, int end_row) {
    const SelectiveStep step = shared;  // so that the compiler sees that no store changes it
    for (; row < end_row; ++row) {
      size_t at = row * step.row_size;
      while (row < end_row && step.visible[row]) ++row;
      const size_t end = row * step.row_size;
      for (; at + kLanes <= end; at += kLanes) {
        VFloat param = load(step.params + at), m1 = load(step.exp_avg + at), m2 = load(step.exp_avg_sq + at);
        step.update_dense(load(step.grads + at), param, m1, m2);
        store(step.params + at, param), store(step.exp_avg + at, m1), store(step.exp_avg_sq + at, m2);
      }
      for (; at < end; ++at) step.update_at(at);
    }
  });
}

}  // namespace rk::adam
