// What prepares a fit of 2D Gaussians (init.h), on the CPU.
#include "core/runner_cpu.h"
#include "gaussians2d/init_math.h"

template struct rk::gaussians2d::InitKernels<rk::Cpu>;
