// The sphere renderer, instantiated for CUDA.
#include "spheres/op.h"
#include "unsorted_raster/driver.cuh"

template struct rk::unsorted_raster::Kernels<rk::spheres::Settings, rk::Cuda>;
