#include "core/runner_cpu.h"
#include "placement/math.h"

namespace rk::placement {

template void ErrorMap::run<CpuRunner>(const Device&) const;
template void Weighing::run<CpuRunner>(const Device&) const;
template void Picking::run<CpuRunner>(const Device&) const;

}  // namespace rk::placement
