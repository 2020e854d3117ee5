// MCMC noise (mcmc_noise.h) on the CPU.
#include "core/runner_cpu.h"
#include "gaussians3d/mcmc_noise.h"

namespace rk::gaussians3d {

template <>
void NoiseKernel<Cpu>::run(const McmcNoise& noise) const {
  CpuRunner(device).for_each(noise.count, noise);
}

}  // namespace rk::gaussians3d
