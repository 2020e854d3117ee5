// The SH and covariance ops (standalone.h) on the CPU.
#include "core/runner_cpu.h"
#include "gaussians3d/standalone.h"

namespace rk::gaussians3d {

template <>
template <class Body>
void StandaloneKernels<Cpu>::run(const Body& body) const {
  CpuRunner(device).for_each(body.size(), body);
}

template void StandaloneKernels<Cpu>::run(const ShForward&) const;
template void StandaloneKernels<Cpu>::run(const ShCoeffsBackward&) const;
template void StandaloneKernels<Cpu>::run(const ShDirsBackward&) const;
template void StandaloneKernels<Cpu>::run(const CovarianceForward&) const;
template void StandaloneKernels<Cpu>::run(const CovarianceBackward&) const;

}  // namespace rk::gaussians3d
