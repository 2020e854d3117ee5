// The surface loss's kernels, instantiated for CUDA.
#include "core/runner_cuda.cuh"
#include "surface_loss/kernels.h"

template struct rk::surface_loss::Kernels<rk::Cuda>;
