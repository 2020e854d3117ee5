#include "core/runner_cuda.cuh"
#include "gaussians2d/birth_math.h"

template struct rk::gaussians2d::BirthKernels<rk::Cuda>;
