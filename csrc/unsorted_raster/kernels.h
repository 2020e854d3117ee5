// The members of `Kernels`, for a family whose `Settings::Op<Driver>` has these:
//   Kept(arena, in)            the arrays that last until the backward pass, with a `filing`
//   Upstream(arena, in)        the backward pass's own
//   projection(in, settings, kept)
//   forward(driver, in, settings, kept, out)
//   backward(driver, in, settings, kept, upstream, grad)
#pragma once

#include "unsorted_raster/op.h"

namespace rk::unsorted_raster {

class CpuDriver;
class CudaDriver;

template <class Backend>
using DriverOn = SelectByBackend<Backend, CpuDriver, CudaDriver>;

template <class Settings, class Backend>
void Kernels<Settings, Backend>::forward(const Inputs& in, Settings settings, OpMemory& memory,
                                         const Outputs& out) const {
  using Driver = DriverOn<Backend>;
  using Op = typename Settings::template Op<Driver>;
  const typename Op::SavedForBackward kept(memory.saved, in);
  const typename Driver::Sorting sorting(memory.scratch, in.dims, kept.filing);
  const typename Driver::Scratch scratch(memory.scratch, in.dims);
  if (!memory.allocated) return;

  const Driver driver(device, in.dims, kept.filing, scratch);
  driver.file(sorting, Op::projection(in, settings, kept));
  Op::forward(driver, in, settings, kept, out);
}

template <class Settings, class Backend>
void Kernels<Settings, Backend>::backward(const Inputs& in, Settings settings, OpMemory& memory,
                                          const Gradients& grad) const {
  using Driver = DriverOn<Backend>;
  using Op = typename Settings::template Op<Driver>;
  const typename Op::SavedForBackward kept(memory.saved, in);
  const typename Op::Upstream upstream(memory.scratch, in);
  const typename Driver::Scratch scratch(memory.scratch, in.dims);
  if (!memory.allocated) return;

  Op::backward(Driver(device, in.dims, kept.filing, scratch), in, settings, kept, upstream, grad);
}

}  // namespace rk::unsorted_raster
