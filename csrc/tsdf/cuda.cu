// The TSDF's kernels, instantiated for CUDA.
#include "core/runner_cuda.cuh"
#include "tsdf/kernels.h"

template struct rk::tsdf::Kernels<rk::Cuda>;
