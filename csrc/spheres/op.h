// The order of the passes. See unsorted_raster/kernels.h.
#pragma once

#include "spheres/backward.h"
#include "unsorted_raster/kernels.h"

namespace rk::spheres {

template <class Driver>
struct Settings::Op {
  using T = typename Driver::Real;
  using SavedForBackward = spheres::SavedForBackward<T>;
  using Upstream = spheres::Upstream<T>;

  static Projection projection(const Inputs& in, Settings settings, const SavedForBackward& kept) {
    return {in, Softness(in, settings), kept.records};
  }

  static void forward(const Driver& driver, const Inputs& in, Settings settings, const SavedForBackward& kept,
                      const Outputs& out) {
    const Softness softness(in, settings);
    for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
      driver.draw(BlendPass<T, width()>{in, softness, channels, kept.records, kept, out});
    });
    if (in.slots && (in.for_backward || out.listing.items)) {
      driver.draw(TrackPass<T>{in, softness, kept.records, kept.table, out.listing});
    }
  }

  static void backward(const Driver& driver, const Inputs& in, Settings settings,
                       const SavedForBackward& kept, const Upstream& upstream, const Gradients& grad) {
    const Replay<T> replay = {Softness(in, settings), kept.records, kept.sights, kept.table, in.slots > 0};
    const bool with_depth = grad.depth;
    driver.each_stamp(Preparation<T>{in, kept, upstream, grad});
    if (with_depth || in.slots || in.tail()) {
      driver.gather(HitGather<T, kGeneral>{replay, in, upstream, with_depth});
    } else {
      driver.gather(HitGather<T, kCommon>{replay, in, upstream, with_depth});
    }
    if (grad.cameras || grad.reached) driver.gather(HitGather<T, kLens>{replay, in, upstream, with_depth});
    gather_tails(driver, in, replay, upstream.tail, grad);
    driver.each_item(grad.cameras, Unprojection{in, kept.records, upstream.sums, upstream.lens_sums, grad});
  }
};

}  // namespace rk::spheres
