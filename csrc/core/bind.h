// Arrays and devices as they cross from Python. Tensors arrive as DLPack capsules: no torch headers.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/camera.h"
#include "core/huge_pages.h"

namespace rk {

namespace nb = nanobind;

#ifdef RK_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

template <class T>
using Array = nb::ndarray<T, nb::c_contig>;
template <class T>
using Maybe = std::optional<Array<T>>;

using Values = Array<const float>;
using MaybeValues = Maybe<const float>;
using MaybeResults = Maybe<float>;
using Workspace = Array<uint8_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Python words the errors that users see. This is the last guard before a kernel indexes the array.
// One that a kernel may write is usually fresh, so the CPU asks for it in huge pages.
template <class T>
auto* checked(const T& array, size_t size, const Device& device, const char* name) {
  const bool on_device = device.is_cuda() ? array.device_type() == nb::device::cuda::value &&
                                                array.device_id() == device.cuda_index
                                          : array.device_type() != nb::device::cuda::value;
  if (array.size() < size || !on_device) {
    throw std::invalid_argument(std::string(name) + ": too small, or on another device");
  }
  if constexpr (!std::is_const_v<typename T::Scalar>) {
    if (!device.is_cuda()) advise_huge_pages(array.data(), array.size());
  }
  return array.data();
}

// Null for an array that was left out.
template <class T>
auto* checked(const std::optional<T>& array, size_t size, const Device& device, const char* name) {
  return array ? checked(*array, size, device, name) : nullptr;
}

// Scratch memory that may be left out if no bytes are needed.
inline void* scratch_of(const std::optional<Workspace>& scratch, size_t bytes, const Device& device) {
  return bytes ? checked(scratch.value(), bytes, device, "scratch") : nullptr;
}

inline Memory memory_of(const Workspace& kept, size_t kept_bytes, const Workspace& scratch,
                        size_t scratch_bytes, const Device& device) {
  return {Arena(checked(kept, kept_bytes, device, "kept")),
          Arena(checked(scratch, scratch_bytes, device, "scratch")), true};
}

template <class Arrays>
Cameras cameras_of(const Arrays& viewmats, const Arrays& intrinsics, size_t pictures, int width, int height,
                   int lens, const Device& device) {
  return {checked(viewmats, pictures * Camera<float>::kViewmatSize, device, "viewmats"),
          checked(intrinsics, pictures * Camera<float>::kIntrinsicsSize, device, "Ks"), width, height,
          Lens(lens)};
}

// Calls work(kernels) with the device's (device.h). Without CUDA, nothing links to Kernels<Cuda>.
template <template <class> class Kernels, class Work>
auto dispatch(const Device& device, Work work) {
  if (device.is_cuda()) {
    if constexpr (kWithCuda) {
      return work(Kernels<Cuda>{device});
    } else {
      throw std::runtime_error("renderkit was built without CUDA; `renderkit doctor` says how to rebuild it");
    }
  }
  return work(Kernels<Cpu>{device});
}

// For kernels that each take one struct.
template <template <class> class Kernels, class Task>
void run_on(const Device& device, const Task& task) {
  dispatch<Kernels>(device, [&](auto on) { on.run(task); });
}

}  // namespace rk
