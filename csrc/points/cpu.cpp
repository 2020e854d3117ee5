#include "points/op.h"
#include "surfaces/driver_cpu.h"

template struct rk::surfaces::Kernels<rk::points::Settings, rk::Cpu>;
