#include "points/op.h"
#include "surfaces/driver.cuh"

template struct rk::surfaces::Kernels<rk::points::Settings, rk::Cuda>;
