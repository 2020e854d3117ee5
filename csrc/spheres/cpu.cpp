#include "spheres/op.h"
#include "surfaces/driver_cpu.h"

template struct rk::surfaces::Kernels<rk::spheres::Settings, rk::Cpu>;
