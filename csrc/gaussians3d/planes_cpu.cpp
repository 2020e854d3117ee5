// The kernels of the Gaussians' planes, instantiated for the CPU.
#include "core/runner_cpu.h"
#include "gaussians3d/planes_kernels.h"

template struct rk::gaussians3d::PlaneKernels<rk::Cpu>;
