// The CPU and CUDA backends, and the launch context of a call.
//
// A kernel family declares its entry points once, in a struct that is a template on Cpu or Cuda and holds the
// Device. Its .cpp files define the members for Cpu and its .cu files those for Cuda. `dispatch` in bind.h
// picks one.
#pragma once

#include <cstdint>
#include <type_traits>

namespace rk {

// The launch context: where and how a call runs.
struct Device {
  int cuda_index;      // negative for the CPU
  uintptr_t stream;    // a cudaStream_t
  int threads;         // on the CPU
  bool deterministic;  // whether sums must be bitwise reproducible; on the CPU they always are

  bool is_cuda() const { return cuda_index >= 0; }
};

struct Cpu;
struct Cuda;

template <class Backend, class ForCpu, class ForCuda>
using SelectByBackend = std::conditional_t<std::is_same_v<Backend, Cpu>, ForCpu, ForCuda>;

}  // namespace rk
