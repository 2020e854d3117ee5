#include "spheres/op.h"
#include "surfaces/driver.cuh"

template struct rk::surfaces::Kernels<rk::spheres::Settings, rk::Cuda>;
