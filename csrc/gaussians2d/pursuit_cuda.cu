// Matching pursuit (pursuit.h) on CUDA.
#include "core/runner_cuda.cuh"
#include "gaussians2d/pursuit_math.h"

template struct rk::gaussians2d::PursuitKernels<rk::Cuda>;
