#include "core/runner_cpu.h"
#include "gaussians3d/mcmc_noise.h"

namespace rk::gaussians3d {

template <>
void NoiseKernel<Cpu>::run(const McmcNoise& jostle) const {
  CpuRunner(device).for_each(jostle.count, jostle);
}

}  // namespace rk::gaussians3d
