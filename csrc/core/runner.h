// Elementwise loops and reductions, for work too light to deserve a driver of its own on each device.
//
// Write the function once as a template, in a header. A .cpp file instantiates it with runner_cpu.h, and a
// .cu file with runner_cuda.cuh. A Runner offers:
//   for_each(count, body)    calls body(i) for each i in [0, count)
//   sum(count, total, term)  sets *total, on the device, to the sum of the integers term(i)
//   partial_sums<N>(count, partials, add)
//                            has add(i, sums) add to N floats, and writes those as a row of `partials` for
//                            each part of [0, count). Returns the number of rows. The order of the terms is
//                            fixed.
//
// A Runner's `cost` is the work of one element against that of a light one, which sizes the CPU's tasks.
#pragma once

#include "core/common.h"

#ifdef __CUDACC__
#define RK_LAMBDA __device__
// Precedes a loop of loads on one GPU thread, so that many are in flight at once.
#define RK_UNROLL _Pragma("unroll 32")
#else
#define RK_LAMBDA
#define RK_UNROLL
#endif

namespace rk {

constexpr int kMaxPartials = 128;

class CpuRunner;
class CudaRunner;

template <class Backend>
using RunnerFor = SelectByBackend<Backend, CpuRunner, CudaRunner>;

}  // namespace rk
