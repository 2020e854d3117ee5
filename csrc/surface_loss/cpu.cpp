// The surface loss's kernels, instantiated for the CPU.
#include "core/runner_cpu.h"
#include "surface_loss/kernels.h"

template struct rk::surface_loss::Kernels<rk::Cpu>;
