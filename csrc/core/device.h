// The two devices.
//
// A family declares its entry points once, in a struct that is a template on Cpu or Cuda and holds the
// Device. Its .cpp files define the members for Cpu and its .cu files those for Cuda. `dispatch` in bind.h
// picks one.
#pragma once

#include <cstdint>
#include <type_traits>

namespace rk {

// Where a call runs.
struct Device {
  int cuda_index;    // negative for the CPU
  uintptr_t stream;  // a cudaStream_t
  int threads;       // on the CPU
  bool repeatable;   // whether sums must have the same bits each time; on the CPU they always do

  bool is_cuda() const { return cuda_index >= 0; }
};

struct Cpu;
struct Cuda;

template <class On, class ForCpu, class ForCuda>
using ByDevice = std::conditional_t<std::is_same_v<On, Cpu>, ForCpu, ForCuda>;

}  // namespace rk
