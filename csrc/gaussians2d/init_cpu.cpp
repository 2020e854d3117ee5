#include "core/runner_cpu.h"
#include "gaussians2d/init_math.h"

template struct rk::gaussians2d::BirthKernels<rk::Cpu>;
