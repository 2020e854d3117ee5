#include "points/op.h"
#include "surfaces/driver_cpu.h"

template struct rk::surfaces::Entry<rk::points::Settings, rk::surfaces::CpuDriver>;
