// Matching pursuit (pursuit.h) on the CPU.
#include "core/runner_cpu.h"
#include "gaussians2d/pursuit_math.h"

template struct rk::gaussians2d::PursuitKernels<rk::Cpu>;
