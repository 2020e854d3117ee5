// Exposure (exposure.h) on CUDA.
#include "core/runner_cuda.cuh"
#include "gaussians3d/exposure_kernels.h"

namespace rk::gaussians3d {

template struct ExposureKernels<Cuda>;

}  // namespace rk::gaussians3d
