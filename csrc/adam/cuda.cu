// A thread moves four floats. The kernel is bound by memory: 16 bytes in and 12 out for each.
#include "adam/float4.cuh"
#include "core/launch.cuh"

namespace rk::adam {

using namespace cuda;

namespace {

__global__ void __launch_bounds__(kBlockSize) move_values(const __grid_constant__ Step step) {
  const size_t first = thread_index() * kRatePeriod;
  if (first >= step.size() || *step.skip != 0.f) return;
  if (first == 0) ++*step.taken;
  const Float4 gradient = *reinterpret_cast<const Float4*>(step.gradient + first);
  Quads state;
  state.read(step, first);
  const Field* field = step.fields;
  while (first >= field->end) ++field;
  state.move(step, *field, first, gradient);
}

}  // namespace

template <>
void Kernels<Cuda>::run(const Step& step) const {
  Stream(device).launch(move_values, step.size() / kRatePeriod, step);
}

}  // namespace rk::adam
