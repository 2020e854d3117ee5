#include "core/runner_cuda.cuh"
#include "gaussians3d/mcmc_noise.h"

namespace rk::gaussians3d {

template <>
void NoiseKernel<Cuda>::run(const McmcNoise& jostle) const {
  CudaRunner(device).for_each(jostle.count, jostle);
}

}  // namespace rk::gaussians3d
