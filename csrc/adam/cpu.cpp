// Fused Adam on the CPU. Threads take chunks of the parameters, and update eight floats at a time.
#include "adam/math.h"
#include "core/threads.h"

namespace rk::adam {

static_assert(kAlignment == kLanes);

template <>
void Kernels<Cpu>::run(const Step& shared) const {
  constexpr int kGrain = 1 << 15;
  if (*shared.skip != 0.f) return;
  ++*shared.steps_taken;
  parallel_for(device.threads, ceil_div(shared.size(), kGrain), [&](int task) {
    const Step step = shared;  // so that the compiler sees that no store changes it
    size_t at = size_t(task) * kGrain;
    const size_t end = at + kGrain;
    for (int index = 0; index < step.num_groups; ++index) {
      const ParamGroup group = step.groups[index];
      const VFloat lrs = generate_vfloat([&](int lane) { return group.lrs[lane % kLrPeriod]; });
      for (; at < vmin(end, group.end); at += kLanes) {
        VFloat param = load(step.params + at), m1 = load(step.exp_avg + at), m2 = load(step.exp_avg_sq + at);
        step.update(group, lrs, load(step.grads + at), param, m1, m2);
        store(step.params + at, param), store(step.exp_avg + at, m1), store(step.exp_avg_sq + at, m2);
      }
    }
  });
}

}  // namespace rk::adam
