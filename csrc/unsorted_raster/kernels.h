// The forward and backward entry points of a family, whose `Settings::Op<Driver>` has these:
//   SavedForBackward(arena, in)  the arrays that last until the backward pass, with a `grid_index`
//   BackwardScratch(arena, in)   the backward pass's scratch arrays
//   project_forward(in, settings, saved)
//   forward(driver, in, settings, saved, out)
//   backward(driver, in, settings, saved, scratch, grad)
#pragma once

#include "unsorted_raster/op.h"

namespace rk::unsorted_raster {

class CpuDriver;
class CudaDriver;

template <class Backend>
using DriverFor = SelectByBackend<Backend, CpuDriver, CudaDriver>;

template <class Settings, class Backend>
void Kernels<Settings, Backend>::forward(const Inputs& in, Settings settings, OpMemory& memory,
                                         const Outputs& out) const {
  using Driver = DriverFor<Backend>;
  using Op = typename Settings::template Op<Driver>;
  const typename Op::SavedForBackward saved(memory.saved, in);
  const typename Driver::BinningScratch binning(memory.scratch, in.dims, saved.grid_index);
  const typename Driver::Scratch driver_scratch(memory.scratch, in.dims);
  if (!memory.allocated) return;

  const Driver driver(device, in.dims, saved.grid_index, driver_scratch);
  driver.bin(binning, Op::project_forward(in, settings, saved));
  Op::forward(driver, in, settings, saved, out);
}

template <class Settings, class Backend>
void Kernels<Settings, Backend>::backward(const Inputs& in, Settings settings, OpMemory& memory,
                                          const Gradients& grad) const {
  using Driver = DriverFor<Backend>;
  using Op = typename Settings::template Op<Driver>;
  const typename Op::SavedForBackward saved(memory.saved, in);
  const typename Op::BackwardScratch scratch(memory.scratch, in);
  const typename Driver::Scratch driver_scratch(memory.scratch, in.dims);
  if (!memory.allocated) return;

  Op::backward(Driver(device, in.dims, saved.grid_index, driver_scratch), in, settings, saved, scratch, grad);
}

}  // namespace rk::unsorted_raster
