// The distances to neighbours on the GPU.
#include "core/runner_cuda.cuh"
#include "pointops/distances.h"

namespace rk::pointops {

template void NeighborKernels<Cuda>::distances(const NeighborDistances&, float*) const;
template void NeighborKernels<Cuda>::distances_backward(const NeighborDistances&, const float*, float*,
                                                        float*) const;

}  // namespace rk::pointops
