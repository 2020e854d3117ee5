// What prepares a fit of 2D Gaussians (init.h), on CUDA.
#include "core/runner_cuda.cuh"
#include "gaussians2d/init_math.h"

template struct rk::gaussians2d::InitKernels<rk::Cuda>;
