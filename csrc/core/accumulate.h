// The size of the scratch memory of accumulate.cuh.
#pragma once

#include "core/common.h"

namespace rk {

// Scratch bytes to accumulate into this many floats in all.
inline size_t accumulator_bytes(const Device& device, size_t floats) {
  return device.is_cuda() && device.deterministic ? floats * sizeof(int64_t) : 0;
}

}  // namespace rk
