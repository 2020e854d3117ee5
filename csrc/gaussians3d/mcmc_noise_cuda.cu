// MCMC noise (mcmc_noise.h) on CUDA.
#include "core/runner_cuda.cuh"
#include "gaussians3d/mcmc_noise.h"

namespace rk::gaussians3d {

template <>
void NoiseKernel<Cuda>::run(const McmcNoise& noise) const {
  CudaRunner(device).for_each(noise.count, noise);
}

}  // namespace rk::gaussians3d
