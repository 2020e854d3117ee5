#include "core/runner_cuda.cuh"
#include "gaussians2d/init_math.h"

template struct rk::gaussians2d::BirthKernels<rk::Cuda>;
