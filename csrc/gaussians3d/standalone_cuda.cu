// The SH and covariance ops (standalone.h) on CUDA.
#include "core/runner_cuda.cuh"
#include "gaussians3d/standalone.h"

namespace rk::gaussians3d {

template <>
template <class Body>
void StandaloneKernels<Cuda>::run(const Body& body) const {
  CudaRunner(device).for_each(body.size(), body);
}

template void StandaloneKernels<Cuda>::run(const ShForward&) const;
template void StandaloneKernels<Cuda>::run(const ShCoeffsBackward&) const;
template void StandaloneKernels<Cuda>::run(const ShDirsBackward&) const;
template void StandaloneKernels<Cuda>::run(const CovarianceForward&) const;
template void StandaloneKernels<Cuda>::run(const CovarianceBackward&) const;

}  // namespace rk::gaussians3d
