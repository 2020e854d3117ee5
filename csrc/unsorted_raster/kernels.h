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

template <class On>
using DriverOn = ByDevice<On, CpuDriver, CudaDriver>;

template <class Settings, class On>
void Kernels<Settings, On>::forward(const Inputs& in, Settings settings, Memory& memory,
                                    const Outputs& out) const {
  using Driver = DriverOn<On>;
  using Op = typename Settings::template Op<Driver>;
  const typename Op::Kept kept(memory.kept, in);
  const typename Driver::Sorting sorting(memory.scratch, in.canvas, kept.filing);
  const typename Driver::Scratch scratch(memory.scratch, in.canvas);
  if (!memory.present) return;

  const Driver driver(device, in.canvas, kept.filing, scratch);
  driver.file(sorting, Op::projection(in, settings, kept));
  Op::forward(driver, in, settings, kept, out);
}

template <class Settings, class On>
void Kernels<Settings, On>::backward(const Inputs& in, Settings settings, Memory& memory,
                                     const Gradients& grad) const {
  using Driver = DriverOn<On>;
  using Op = typename Settings::template Op<Driver>;
  const typename Op::Kept kept(memory.kept, in);
  const typename Op::Upstream upstream(memory.scratch, in);
  const typename Driver::Scratch scratch(memory.scratch, in.canvas);
  if (!memory.present) return;

  Op::backward(Driver(device, in.canvas, kept.filing, scratch), in, settings, kept, upstream, grad);
}

}  // namespace rk::unsorted_raster
