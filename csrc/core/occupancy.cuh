// The grid size for a kernel whose blocks loop over equal shares of the work.
#pragma once

#include "core/launch.cuh"

namespace rk {

// The streaming multiprocessors of the current GPU.
inline int multiprocessor_count() {
  int device, count;
  cuda_check(cudaGetDevice(&device));
  cuda_check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// The blocks of the kernel that the current GPU holds at once. More would leave part of it idle in their last
// wave. It is asked once: on another model of GPU the number is only less apt.
template <auto Kernel, int Threads>
int resident_blocks() {
  static const int blocks = [] {
    int per_multiprocessor;
    cuda_check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, Kernel, Threads, 0));
    return multiprocessor_count() * vmax(per_multiprocessor, 1);
  }();
  return blocks;
}

}  // namespace rk
