// Exposure (exposure.h) on the CPU.
#include "core/runner_cpu.h"
#include "gaussians3d/exposure_kernels.h"

namespace rk::gaussians3d {

template struct ExposureKernels<Cpu>;

}  // namespace rk::gaussians3d
