// The distances to neighbours on the CPU.
#include "pointops/ieee_cpu.h"
// Only after the rounding is set.
#include "core/runner_cpu.h"
#include "pointops/distances.h"

namespace rk::pointops {

template void NeighborKernels<Cpu>::distances(const NeighborDistances&, float*) const;
template void NeighborKernels<Cpu>::distances_backward(const NeighborDistances&, const float*, float*,
                                                       float*) const;

}  // namespace rk::pointops
