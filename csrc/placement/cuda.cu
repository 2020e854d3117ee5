#include "core/runner_cuda.cuh"
#include "placement/math.h"

template struct rk::placement::Kernels<rk::Cuda>;
