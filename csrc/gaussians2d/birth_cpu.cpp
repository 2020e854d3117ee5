#include "core/runner_cpu.h"
#include "gaussians2d/birth_math.h"

namespace rk::gaussians2d {

template void Births::run<CpuRunner>(const Device&) const;
template void StorageKeys::run<CpuRunner>(const Device&) const;

}  // namespace rk::gaussians2d
