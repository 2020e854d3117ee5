// The point rasteriser, instantiated for CUDA.
#include "points/op.h"
#include "unsorted_raster/driver.cuh"

template struct rk::unsorted_raster::Kernels<rk::points::Settings, rk::Cuda>;
