// Binding helper for the splat arrays that Python passes in.
#pragma once

#include "core/bind.h"
#include "gaussians3d/splat.h"

namespace rk::gaussians3d {

// Returns the array as splats, after checking its size, device and alignment: splats are loaded 16 bytes at a
// time.
template <class Float>
auto* checked_splats(const Array<Float>& array, size_t count, const Device& device) {
  Float* data = checked_data(array, count * kSplatSize, device, "splats");
  if (reinterpret_cast<uintptr_t>(data) % alignof(Splat)) throw std::invalid_argument("splats: not aligned");
  return reinterpret_cast<std::conditional_t<std::is_const_v<Float>, const Splat, Splat>*>(data);
}

}  // namespace rk::gaussians3d
