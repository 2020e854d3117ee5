// Adam's state for four consecutive floats, which a CUDA thread loads and stores 16 bytes at a time.
#pragma once

#include "adam/math.h"

namespace rk::adam::cuda {

struct alignas(16) AlignedFloat4 {
  float data[kVectorSize];
};

class AdamState4 {
 public:
  __device__ void read(const AdamState& state, size_t first) {
    params_ = at(state.params, first), m1_ = at(state.exp_avg, first), m2_ = at(state.exp_avg_sq, first);
  }

  __device__ void update(const AdamState& state, const ParamGroup& group, size_t first,
                         const AlignedFloat4& grads, const AlignedFloat4& lr_scales = {1.f, 1.f, 1.f, 1.f}) {
#pragma unroll
    for (int k = 0; k < kVectorSize; ++k) {
      state.update(group, group.lr * lr_scales.data[k], grads.data[k], params_.data[k], m1_.data[k],
                   m2_.data[k]);
    }
    at(state.params, first) = params_, at(state.exp_avg, first) = m1_, at(state.exp_avg_sq, first) = m2_;
  }

 private:
  __device__ static AlignedFloat4& at(float* array, size_t first) {
    return *reinterpret_cast<AlignedFloat4*>(array + first);
  }

  AlignedFloat4 params_, m1_, m2_;
};

}  // namespace rk::adam::cuda
