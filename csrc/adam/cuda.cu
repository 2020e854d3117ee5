// Fused Adam on CUDA. A thread updates four floats. The kernel is memory-bound: 16 bytes in and 12 out for
// each float.
#include "adam/float4.cuh"
#include "core/launch.cuh"

namespace rk::adam {

using namespace cuda;

namespace {

__global__ void __launch_bounds__(kBlockSize) adam_step_kernel(const __grid_constant__ GroupBatch batch) {
  if (*batch.skip != 0.f) return;
  if (thread_index() == 0 && batch.steps_taken) ++*batch.steps_taken;
  const size_t first = batch.begin() + thread_index() * kVectorSize;
  if (first >= batch.end()) return;
  const AlignedFloat4 grads = *reinterpret_cast<const AlignedFloat4*>(batch.grads + first);
  AdamState4 state;
  state.read(batch, first);
  const ParamGroup* group = batch.groups;
  while (first >= group->end) ++group;
  AlignedFloat4 lr_scales = {1.f, 1.f, 1.f, 1.f};
  if (group->lr_scales) {
    lr_scales = *reinterpret_cast<const AlignedFloat4*>(group->lr_scales + (first - group->begin));
  }
  state.update(batch, *group, first, grads, lr_scales);
}

}  // namespace

template <>
void Kernels<Cuda>::run(const GroupBatch& batch) const {
  // One thread counts the step, even if the groups are empty.
  const size_t threads = vmax((batch.end() - batch.begin()) / kVectorSize, size_t(1));
  Stream(device).launch(adam_step_kernel, threads, batch);
}

}  // namespace rk::adam
