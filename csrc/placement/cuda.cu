#include "core/runner_cuda.cuh"
#include "placement/math.h"

namespace rk::placement {

template void ErrorMap::run<CudaRunner>(const Device&) const;
template void Weighing::run<CudaRunner>(const Device&) const;
template void Picking::run<CudaRunner>(const Device&) const;

}  // namespace rk::placement
