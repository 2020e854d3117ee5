#include "adam/math.h"
#include "core/threads.h"

namespace rk::adam {

static_assert(kAlignment == kLanes);

template <>
void Kernels<Cpu>::run(const Step& shared) const {
  constexpr int kGrain = 1 << 15;
  if (*shared.skip != 0.f) return;
  ++*shared.taken;
  parallel_for(device.threads, ceil_div(shared.size(), kGrain), [&](int task) {
    const Step step = shared;  // so that the compiler sees that no store changes it
    size_t at = size_t(task) * kGrain;
    const size_t end = at + kGrain;
    for (int index = 0; index < step.count; ++index) {
      const Field field = step.fields[index];
      const VFloat rates = generate_vfloat([&](int lane) { return field.rates[lane % kRatePeriod]; });
      for (; at < vmin(end, field.end); at += kLanes) {
        VFloat value = load(step.values + at), mean = load(step.means + at), square = load(step.squares + at);
        step.move(field, rates, load(step.gradient + at), value, mean, square);
        store(step.values + at, value), store(step.means + at, mean), store(step.squares + at, square);
      }
    }
  });
}

}  // namespace rk::adam
