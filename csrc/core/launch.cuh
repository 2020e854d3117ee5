// Launching kernels on the caller's device and stream, with every error checked.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/common.h"

namespace rk {

constexpr int kWarp = 32, kBlock = 256, kLargestBlock = 1024;
constexpr unsigned kAllLanes = ~0u;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) +
                             ". `renderkit doctor` checks this build against the GPU.");
  }
}

// Makes the device current while it lives.
class Stream {
 public:
  explicit Stream(const Device& device)
      : handle_(reinterpret_cast<cudaStream_t>(device.stream)), index_(device.cuda_index) {
    check(cudaGetDevice(&previous_));
    if (previous_ != index_) check(cudaSetDevice(index_));
  }
  Stream(const Stream&) = delete;
  ~Stream() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }

  cudaStream_t handle() const { return handle_; }

  void clear(void* memory, size_t bytes) const {
    if (bytes) check(cudaMemsetAsync(memory, 0, bytes, handle_));
  }

  template <class... Parameters, class... Arguments>
  void launch_blocks(void (*kernel)(Parameters...), dim3 blocks, int threads,
                     const Arguments&... arguments) const {
    if (blocks.x == 0) return;
    kernel<<<blocks, threads, 0, handle_>>>(arguments...);
    check(cudaGetLastError());
  }

  // At least `threads` threads; the kernel finds its own with thread_index().
  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, int64_t threads, const Arguments&... arguments) const {
    launch_blocks(kernel, ceil_div(threads, kBlock), kBlock, arguments...);
  }

 private:
  cudaStream_t handle_;
  int index_, previous_ = 0;
};

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }
__device__ inline int lane_index() { return threadIdx.x % kWarp; }
__device__ inline unsigned lanes_below() { return (1u << lane_index()) - 1; }

template <class T>
__device__ T warp_total(T value) {
  for (int stride = kWarp / 2; stride > 0; stride /= 2) value += __shfl_xor_sync(kAllLanes, value, stride);
  return value;
}

// The sum over this lane and those below it.
__device__ inline int warp_running_total(int value) {
  for (int stride = 1; stride < kWarp; stride *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, stride);
    if (lane_index() >= stride) value += below;
  }
  return value;
}

__device__ inline int warp_greatest(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int stride = kWarp / 2; stride > 0; stride /= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, stride));
  return value;
#endif
}

}  // namespace rk
