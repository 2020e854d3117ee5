// The 16-bit float types that kernels read in place. They only store: all maths is in float32.
// csrc/core/half_bind.h takes them from Python, and `TensorChecker.check(half=True)` lets them through.
#pragma once

#include "core/common.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace rk {

enum class StorageType { kFloat32, kFloat16, kBFloat16 };

RK_HD int storage_size(StorageType type) { return type == StorageType::kFloat32 ? 4 : 2; }

// IEEE binary16. The conversion is exact, for subnormals, infinities and NaN too.
struct Float16 {
  uint16_t bits;

  RK_HD operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    // No step has a subnormal float32, which the CPU kernels flush to zero.
    constexpr uint32_t kExponent = 0x1f << 23, kRebias = (127 - 15) << 23;
    const uint32_t shifted = uint32_t(bits & 0x7fff) << 13, exponent = shifted & kExponent;
    const uint32_t normal = shifted + (exponent == kExponent ? 2 * kRebias : kRebias);
    const uint32_t subnormal = float_as_uint(float(bits & 0x3ff) * 0x1p-24f);
    return uint_as_float((exponent ? normal : subnormal) | uint32_t(bits & 0x8000) << 16);
#endif
  }
};

// The high half of a float32.
struct BFloat16 {
  uint16_t bits;

  RK_HD operator float() const { return uint_as_float(uint32_t(bits) << 16); }
};

// Calls body(typed), with `data` as a pointer to float, Float16 or BFloat16.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
RK_HD auto with_storage(StorageType type, const void* data, const Body& body) {
  if (type == StorageType::kFloat16) return body(static_cast<const Float16*>(data));
  if (type == StorageType::kBFloat16) return body(static_cast<const BFloat16*>(data));
  return body(static_cast<const float*>(data));
}

}  // namespace rk
