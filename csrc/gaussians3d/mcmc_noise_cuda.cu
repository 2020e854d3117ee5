#include "core/runner_cuda.cuh"
#include "gaussians3d/mcmc_noise.h"

namespace rk::gaussians3d {

template <>
void Jostler<Cuda>::run(const Jostle& jostle) const {
  CudaRunner(device).each(jostle.count, jostle);
}

}  // namespace rk::gaussians3d
