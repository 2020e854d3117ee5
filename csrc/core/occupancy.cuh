// The grid size for a kernel whose blocks loop over equal shares of the work.
#pragma once

#include "core/launch.cuh"

namespace rk {

// The blocks of the kernel that the current GPU holds at once. More would leave part of it idle in their last
// wave. It is asked once: on another model of GPU the number is only less apt.
template <auto Kernel, int Threads>
int resident_blocks() {
  static const int blocks = [] {
    int device, multiprocessors, per_multiprocessor;
    cuda_check(cudaGetDevice(&device));
    cuda_check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
    cuda_check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, Kernel, Threads, 0));
    return multiprocessors * vmax(per_multiprocessor, 1);
  }();
  return blocks;
}

}  // namespace rk
