#include "spheres/op.h"
#include "surfaces/driver_cpu.h"

template struct rk::surfaces::Entry<rk::spheres::Settings, rk::surfaces::CpuDriver>;
