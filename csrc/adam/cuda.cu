// A thread moves four floats. The kernel is bound by memory: 16 bytes in and 12 out for each.
#include "adam/math.h"
#include "core/launch.cuh"

namespace rk::adam::cuda {
namespace {

struct alignas(16) Quad {
  float of[kRatePeriod];
};

__global__ void __launch_bounds__(kBlock) move_values(const __grid_constant__ Step step) {
  const size_t first = thread_index() * kRatePeriod;
  if (first >= step.size() || *step.skip != 0.f) return;
  if (first == 0) ++*step.taken;
  const auto at = [&](float* array) -> Quad& { return *reinterpret_cast<Quad*>(array + first); };
  const Quad gradient = *reinterpret_cast<const Quad*>(step.gradient + first);
  Quad values = at(step.values), means = at(step.means), squares = at(step.squares);
  const Field* field = step.fields;
  while (first >= field->end) ++field;
#pragma unroll
  for (int k = 0; k < kRatePeriod; ++k) {
    step.move(*field, field->rates[k], gradient.of[k], values.of[k], means.of[k], squares.of[k]);
  }
  at(step.values) = values, at(step.means) = means, at(step.squares) = squares;
}

}  // namespace

void run(const Device& device, const Step& step) {
  Stream(device).launch(move_values, step.size() / kRatePeriod, step);
}

}  // namespace rk::adam::cuda
