#include "core/runner_cpu.h"
#include "gaussians3d/mcmc_noise.h"

namespace rk::gaussians3d {

template <>
void Jostler<Cpu>::run(const Jostle& jostle) const {
  CpuRunner(device).each(jostle.count, jostle);
}

}  // namespace rk::gaussians3d
