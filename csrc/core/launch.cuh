// Launching kernels on the caller's device and stream, with every error checked.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "core/warp.cuh"

namespace rk {

constexpr int kBlockSize = 256, kMaxBlockSize = 1024;

inline void cuda_check(cudaError_t status) {
  if (status != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) +
                             ". `renderkit doctor` checks this build against the GPU.");
  }
}

// The driver's calls to get and set the thread's CUDA context; the runtime has already loaded the driver.
// Restoring a device with `cudaSetDevice` would create a context there: on GPU 0, for a thread that had
// chosen none.
struct CurrentContext {
  int (*get)(void**);
  int (*set)(void*);

  static const CurrentContext& calls() {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    static const CurrentContext found = {reinterpret_cast<decltype(get)>(dlsym(driver, "cuCtxGetCurrent")),
                                         reinterpret_cast<decltype(set)>(dlsym(driver, "cuCtxSetCurrent"))};
    return found;
  }
};

// The caller's CUDA stream, and a device guard: the device is current while this lives.
class Stream {
 public:
  explicit Stream(const Device& device) : handle_(reinterpret_cast<cudaStream_t>(device.stream)) {
    int index;
    cuda_check(cudaGetDevice(&index));
    CurrentContext::calls().get(&previous_);
    // A thread with no context stands for GPU 0, whichever device this runtime last saw on it.
    switched_ = device.cuda_index != (previous_ ? index : 0);
    if (switched_ || index != device.cuda_index) cuda_check(cudaSetDevice(device.cuda_index));
  }
  Stream(const Stream&) = delete;
  ~Stream() {
    if (switched_) CurrentContext::calls().set(previous_);
  }

  cudaStream_t handle() const { return handle_; }

  void clear(void* memory, size_t bytes) const {
    if (bytes) cuda_check(cudaMemsetAsync(memory, 0, bytes, handle_));
  }

  template <class... Parameters, class... Arguments>
  void launch_blocks(void (*kernel)(Parameters...), dim3 blocks, int threads,
                     const Arguments&... arguments) const {
    if (blocks.x == 0) return;
    kernel<<<blocks, threads, 0, handle_>>>(arguments...);
    cuda_check(cudaGetLastError());
  }

  // Launches at least `threads` threads, in blocks of kBlockSize. Each finds its own with thread_index().
  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, int64_t threads, const Arguments&... arguments) const {
    launch_blocks(kernel, ceil_div(threads, kBlockSize), kBlockSize, arguments...);
  }

 private:
  cudaStream_t handle_;
  void* previous_ = nullptr;
  bool switched_;
};

// A CUDA event: lets the host wait for the work that was queued before `record`, and for no more.
class Event {
 public:
  Event() { cuda_check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record(const Stream& stream) const { cuda_check(cudaEventRecord(event_, stream.handle())); }
  void wait() const { cuda_check(cudaEventSynchronize(event_)); }

 private:
  cudaEvent_t event_;
};

__device__ inline int64_t thread_index() { return int64_t(blockIdx.x) * kBlockSize + threadIdx.x; }

}  // namespace rk
