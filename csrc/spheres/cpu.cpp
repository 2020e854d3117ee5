// The sphere renderer, instantiated for the CPU.
#include "spheres/op.h"
#include "unsorted_raster/driver_cpu.h"

template struct rk::unsorted_raster::Kernels<rk::spheres::Settings, rk::Cpu>;
