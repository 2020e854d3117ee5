// Elementwise loops and reductions, for work too light to deserve a driver of its own on each device.
//
// Write the function once as a template, in a header. A .cpp file instantiates it with runner_cpu.h, and a
// .cu file with runner_cuda.cuh. A Runner offers:
//   for_each(count, body)    calls body(i) for each i in [0, count)
//   sum(count, total, term)  sets *total, on the device, to the sum of the integers term(i)
#pragma once

#include "core/common.h"

#ifdef __CUDACC__
#define RK_LAMBDA __device__
#else
#define RK_LAMBDA
#endif

namespace rk {

class CpuRunner;
class CudaRunner;

template <class Backend>
using RunnerFor = SelectByBackend<Backend, CpuRunner, CudaRunner>;

}  // namespace rk
