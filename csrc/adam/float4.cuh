// Adam's state for four neighbouring floats, which a thread reads and writes 16 bytes at a time.
#pragma once

#include "adam/math.h"

namespace rk::adam::cuda {

struct alignas(16) Float4 {
  float of[kRatePeriod];
};

class Quads {
 public:
  __device__ void read(const Mover& mover, size_t first) {
    values_ = at(mover.values, first), means_ = at(mover.means, first), squares_ = at(mover.squares, first);
  }

  __device__ void move(const Mover& mover, const Field& field, size_t first, const Float4& gradient) {
#pragma unroll
    for (int k = 0; k < kRatePeriod; ++k) {
      mover.move(field, field.rates[k], gradient.of[k], values_.of[k], means_.of[k], squares_.of[k]);
    }
    at(mover.values, first) = values_, at(mover.means, first) = means_, at(mover.squares, first) = squares_;
  }

 private:
  __device__ static Float4& at(float* array, size_t first) {
    return *reinterpret_cast<Float4*>(array + first);
  }

  Float4 values_, means_, squares_;
};

}  // namespace rk::adam::cuda
