#include "core/runner_cuda.cuh"
#include "gaussians2d/birth_math.h"

namespace rk::gaussians2d {

template void Births::run<CudaRunner>(const Device&) const;
template void StorageKeys::run<CudaRunner>(const Device&) const;

}  // namespace rk::gaussians2d
