// Binding helper for the arrays that may be float32, float16 or bfloat16.
#pragma once

#include "core/bind.h"
#include "core/half.h"

namespace rk {

using StoredInput = nb::ndarray<nb::ro, nb::c_contig>;

inline StorageType storage_type(const StoredInput& array, const char* name) {
  using Code = nb::dlpack::dtype_code;
  if (array.dtype() == nb::dtype<float>()) return StorageType::kFloat32;
  if (array.dtype() == nb::dlpack::dtype{uint8_t(Code::Float), 16, 1}) return StorageType::kFloat16;
  if (array.dtype() == nb::dlpack::dtype{uint8_t(Code::Bfloat), 16, 1}) return StorageType::kBFloat16;
  throw std::invalid_argument(std::string(name) + ": expected float32, float16 or bfloat16");
}

}  // namespace rk
