#include "spheres/op.h"
#include "surfaces/driver.cuh"

template struct rk::surfaces::Entry<rk::spheres::Settings, rk::surfaces::CudaDriver>;
