#include "core/runner_cpu.h"
#include "placement/math.h"

template struct rk::placement::Kernels<rk::Cpu>;
