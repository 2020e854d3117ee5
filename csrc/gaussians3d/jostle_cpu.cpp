#include "core/runner_cpu.h"
#include "gaussians3d/jostle.h"

namespace rk::gaussians3d::cpu {

void run(const Device& device, const Jostle& jostle) { CpuRunner(device).each(jostle.count, jostle); }

}  // namespace rk::gaussians3d::cpu
