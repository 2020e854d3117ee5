// The kernels of the Gaussians' planes, instantiated for CUDA.
#include "core/runner_cuda.cuh"
#include "gaussians3d/planes_kernels.h"

template struct rk::gaussians3d::PlaneKernels<rk::Cuda>;
