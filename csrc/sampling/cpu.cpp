// The pixel sampling kernels, instantiated for the CPU.
#include "core/runner_cpu.h"
#include "sampling/math.h"

template struct rk::sampling::Kernels<rk::Cpu>;
