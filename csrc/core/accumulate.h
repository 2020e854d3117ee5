// The scratch memory of accumulate.cuh.
#pragma once

#include "core/common.h"

namespace rk {

// For arrays of this many floats in all.
inline size_t sums_bytes(const Device& device, size_t floats) {
  return device.is_cuda() && device.repeatable ? floats * sizeof(int64_t) : 0;
}

}  // namespace rk
