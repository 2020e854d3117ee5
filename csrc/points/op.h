// The order of the passes. See unsorted_raster/kernels.h.
#pragma once

#include "points/backward.h"
#include "unsorted_raster/kernels.h"

namespace rk::points {

template <class Driver>
struct Settings::Op {
  using T = typename Driver::Real;
  using SavedForBackward = points::SavedForBackward<T>;
  using Upstream = points::Upstream<T>;

  static Projection projection(const Inputs& in, Settings, const SavedForBackward& kept) {
    return {in, kept.records};
  }

  static void forward(const Driver& driver, const Inputs& in, Settings settings, const SavedForBackward& kept,
                      const Outputs& out) {
    driver.draw(CompositePass<T>{in, settings.mode, kept.records, kept.table, out});
  }

  static void backward(const Driver& driver, const Inputs& in, Settings settings,
                       const SavedForBackward& kept, const Upstream& upstream, const Gradients& grad) {
    const Replay<T> replay = {kept.records, kept.table, upstream.shares};
    driver.each_stamp(Preparation<T>{in, settings.mode, kept, upstream, grad});
    driver.gather(FragmentGather<T>{replay, in, upstream.pulls, grad.listed_depths, grad.listed_details,
                                    upstream.sums});
    gather_tails(driver, in, replay, upstream.tail, grad);
    driver.each_item(grad.cameras, Unprojection{in, kept.records, upstream.sums, grad});
  }
};

}  // namespace rk::points
