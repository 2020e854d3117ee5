// nanobind helpers: array checks and device dispatch. Tensors arrive as DLPack capsules, so no torch headers
// are needed.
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
using OptionalArray = std::optional<Array<T>>;

using FloatInput = Array<const float>;
using OptionalInput = OptionalArray<const float>;
using OptionalOutput = OptionalArray<float>;
using Workspace = Array<uint8_t>;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

// Returns an array's data after checking its size and device. Python raises the errors that users see; this
// is the last guard before a kernel indexes it. A writable CPU array is usually fresh, so it gets huge pages.
template <class T>
auto* checked_data(const T& array, size_t size, const Device& device, const char* name) {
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

// The same for an optional array, which gives null if it is absent.
template <class T>
auto* checked_data(const std::optional<T>& array, size_t size, const Device& device, const char* name) {
  return array ? checked_data(*array, size, device, name) : nullptr;
}

// Checks scratch memory, which may be absent if no bytes are needed.
inline void* checked_scratch(const std::optional<Workspace>& scratch, size_t bytes, const Device& device) {
  return bytes ? checked_data(scratch.value(), bytes, device, "scratch") : nullptr;
}

inline OpMemory checked_memory(const Workspace& saved, size_t saved_bytes, const Workspace& scratch,
                               size_t scratch_bytes, const Device& device) {
  return {Arena(checked_data(saved, saved_bytes, device, "saved")),
          Arena(checked_data(scratch, scratch_bytes, device, "scratch")), true};
}

template <class Arrays>
Cameras checked_cameras(const Arrays& viewmats, const Arrays& intrinsics, size_t images, int width,
                        int height, int camera_model, const Device& device) {
  return {checked_data(viewmats, images * Camera<float>::kViewmatSize, device, "viewmats"),
          checked_data(intrinsics, images * Camera<float>::kIntrinsicsSize, device, "Ks"), width, height,
          CameraModel(camera_model)};
}

// Calls work(kernels) with the device's backend (device.h). Without CUDA, nothing links to Kernels<Cuda>.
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

// Dispatches to kernels whose entry point is run(task).
template <template <class> class Kernels, class Task>
void run_on(const Device& device, const Task& task) {
  dispatch<Kernels>(device, [&](auto backend) { backend.run(task); });
}

}  // namespace rk
