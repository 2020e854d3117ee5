#include "core/runner_cpu.h"
#include "gaussians2d/birth_math.h"

template struct rk::gaussians2d::BirthKernels<rk::Cpu>;
