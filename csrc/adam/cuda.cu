// Fused Adam on CUDA. A thread updates four floats. The kernel is memory-bound: 16 bytes in and 12 out for
// each float.
#include "adam/float4.cuh"
#include "core/launch.cuh"

namespace rk::adam {

using namespace cuda;

namespace {

__global__ void __launch_bounds__(kBlockSize) adam_step_kernel(const __grid_constant__ Step step) {
  const size_t first = thread_index() * kLrPeriod;
  if (first >= step.size() || *step.skip != 0.f) return;
  if (first == 0) ++*step.steps_taken;
  const AlignedFloat4 grads = *reinterpret_cast<const AlignedFloat4*>(step.grads + first);
  AdamState4 state;
  state.read(step, first);
  const ParamGroup* group = step.groups;
  while (first >= group->end) ++group;
  state.update(step, *group, first, grads);
}

}  // namespace

template <>
void Kernels<Cuda>::run(const Step& step) const {
  Stream(device).launch(adam_step_kernel, step.size() / kLrPeriod, step);
}

}  // namespace rk::adam
