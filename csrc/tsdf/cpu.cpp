// The TSDF's kernels, instantiated for the CPU.
#include "core/runner_cpu.h"
#include "tsdf/kernels.h"

template struct rk::tsdf::Kernels<rk::Cpu>;
