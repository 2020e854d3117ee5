// The point rasteriser, instantiated for the CPU.
#include "points/op.h"
#include "unsorted_raster/driver_cpu.h"

template struct rk::unsorted_raster::Kernels<rk::points::Settings, rk::Cpu>;
