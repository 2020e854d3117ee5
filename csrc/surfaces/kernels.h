// The members of `Kernels`, for a family whose `Settings::Op<Driver>` has these:
//   Kept(arena, in)            the arrays that last until the backward pass, with a `filing`
//   Upstream(arena, in)        the backward pass's own
//   projection(in, settings, kept)
//   forward(driver, in, settings, kept, out)
//   backward(driver, in, settings, kept, upstream, grad)
#pragma once

#include "surfaces/op.h"

namespace rk::surfaces {

template <class Settings, class Driver>
using OpOf = typename Settings::template Op<Driver>;

template <class Settings, class Driver>
Sizes Kernels<Settings, Driver>::forward_sizes(const Inputs& in) {
  Memory memory;
  const typename OpOf<Settings, Driver>::Kept kept(memory.kept, in);
  const typename Driver::Sorting sorting(memory.scratch, in.canvas, kept.filing);
  const typename Driver::Scratch scratch(memory.scratch, in.canvas);
  return {memory.kept.used(), memory.scratch.used()};
}

template <class Settings, class Driver>
size_t Kernels<Settings, Driver>::backward_size(const Inputs& in) {
  Arena arena;
  const typename OpOf<Settings, Driver>::Upstream upstream(arena, in);
  const typename Driver::Scratch scratch(arena, in.canvas);
  return arena.used();
}

template <class Settings, class Driver>
void Kernels<Settings, Driver>::forward(const Device& device, const Inputs& in, Settings settings,
                                        Memory memory, const Outputs& out) {
  using Op = OpOf<Settings, Driver>;
  const typename Op::Kept kept(memory.kept, in);
  const typename Driver::Sorting sorting(memory.scratch, in.canvas, kept.filing);
  const Driver driver(device, in.canvas, kept.filing, {memory.scratch, in.canvas});
  driver.file(sorting, Op::projection(in, settings, kept));
  Op::forward(driver, in, settings, kept, out);
}

template <class Settings, class Driver>
void Kernels<Settings, Driver>::backward(const Device& device, const Inputs& in, Settings settings,
                                         Memory memory, const Gradients& grad) {
  using Op = OpOf<Settings, Driver>;
  const typename Op::Kept kept(memory.kept, in);
  const typename Op::Upstream upstream(memory.scratch, in);
  const Driver driver(device, in.canvas, kept.filing, {memory.scratch, in.canvas});
  Op::backward(driver, in, settings, kept, upstream, grad);
}

}  // namespace rk::surfaces
