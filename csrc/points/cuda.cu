#include "points/op.h"
#include "surfaces/driver.cuh"

template struct rk::surfaces::Entry<rk::points::Settings, rk::surfaces::CudaDriver>;
