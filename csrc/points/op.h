// The point rasteriser's sequence of passes, forward and backward. See unsorted_raster/kernels.h.
#pragma once

#include "points/backward.h"
#include "unsorted_raster/kernels.h"

namespace rk::points {

template <class Driver>
struct Settings::Op {
  using T = typename Driver::Real;
  using SavedForBackward = points::SavedForBackward<T>;
  using BackwardScratch = points::BackwardScratch<T>;

  static ProjectForward project_forward(const Inputs& in, Settings, const SavedForBackward& saved) {
    return {in, saved.records};
  }

  static void forward(const Driver& driver, const Inputs& in, Settings settings,
                      const SavedForBackward& saved, const Outputs& out) {
    driver.rasterize(CompositePass<T>{in, settings.mode, saved.records, saved.slot_table, out});
  }

  static void backward(const Driver& driver, const Inputs& in, Settings settings,
                       const SavedForBackward& saved, const BackwardScratch& scratch, const Gradients& grad) {
    const RecomputeForward<T> recompute = {saved.records, saved.slot_table, scratch.fragment_grads};
    driver.for_each_packet(BackwardSetup<T>{in, settings.mode, saved, scratch, grad});
    driver.gather(FragmentGather<T>{recompute, in, scratch.pixel_grads, grad.hit_depths, grad.hit_details,
                                    scratch.sums});
    gather_extra_channels(driver, in, recompute, scratch.grad_extra, grad);
    driver.for_each_primitive(grad.cameras, ProjectBackward{in, saved.records, scratch.sums, grad});
  }
};

}  // namespace rk::points
