// Fused Adam on CUDA. A thread updates four floats. The kernel is memory-bound: 16 bytes in and 12 out for
// each float.
#include "adam/math.h"
#include "core/launch.cuh"

namespace rk::adam {

namespace {

constexpr int kVectorSize = 4;

struct alignas(16) Vector {
  float data[kVectorSize];

  __device__ bool is_zero() const {
    return data[0] == 0.f && data[1] == 0.f && data[2] == 0.f && data[3] == 0.f;
  }
};

__device__ Vector vector_at(const float* array, size_t first) {
  return *reinterpret_cast<const Vector*>(array + first);
}
__device__ Vector vector_or(const float* array, size_t first, float value) {
  return array ? vector_at(array, first) : Vector{value, value, value, value};
}
__device__ void store(float* array, size_t first, const Vector& values) {
  *reinterpret_cast<Vector*>(array + first) = values;
}

__global__ void __launch_bounds__(kBlockSize) adam_step_kernel(const __grid_constant__ GroupBatch batch) {
  if (*batch.skip != 0.f) return;
  if (thread_index() == 0 && batch.steps_taken) ++*batch.steps_taken;
  const size_t first = batch.begin() + thread_index() * kVectorSize;
  if (first >= batch.end()) return;
  const ParamGroup* group = batch.groups;
  while (first >= group->end) ++group;
  const Vector grads = vector_at(batch.grads, first);
  if (group->sparse && grads.is_zero()) return;
  Vector params = vector_at(batch.params, first), m1 = vector_at(batch.exp_avg, first),
         m2 = vector_at(batch.exp_avg_sq, first);
  const Vector lr_scales = vector_or(group->lr_scales, first - group->begin, 1.f),
               min_values = vector_or(group->min_values, first - group->begin, group->min_value);
#pragma unroll
  for (int k = 0; k < kVectorSize; ++k) {
    batch.update(*group, group->lr * lr_scales.data[k], min_values.data[k], grads.data[k], params.data[k],
                 m1.data[k], m2.data[k]);
  }
  store(batch.params, first, params), store(batch.exp_avg, first, m1), store(batch.exp_avg_sq, first, m2);
}

// A thread updates one float, as a row's size is no multiple of four.
__global__ void __launch_bounds__(kBlockSize) selective_adam_kernel(const SelectiveStep step) {
  const size_t at = thread_index();
  if (at < step.rows * step.row_size && step.visible[at / step.row_size]) step.update_at(at);
}

}  // namespace

template <>
void Kernels<Cuda>::run(const GroupBatch& batch) const {
  // One thread counts the step, even if the groups are empty.
  const size_t threads = vmax((batch.end() - batch.begin()) / kVectorSize, size_t(1));
  Stream(device).launch(adam_step_kernel, threads, batch);
}

template <>
void Kernels<Cuda>::run(const SelectiveStep& step) const {
  Stream(device).launch(selective_adam_kernel, step.rows * step.row_size, step);
}

}  // namespace rk::adam
