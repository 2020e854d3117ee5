// The pixel sampling kernels, instantiated for CUDA.
#include "core/runner_cuda.cuh"
#include "sampling/math.h"

template struct rk::sampling::Kernels<rk::Cuda>;
