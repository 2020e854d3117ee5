// The sphere renderer's sequence of passes, forward and backward. See unsorted_raster/kernels.h.
#pragma once

#include "spheres/backward.h"
#include "unsorted_raster/kernels.h"

namespace rk::spheres {

template <class Driver>
struct Settings::Op {
  using T = typename Driver::Real;
  using SavedForBackward = spheres::SavedForBackward<T>;
  using BackwardScratch = spheres::BackwardScratch<T>;

  static ProjectForward project_forward(const Inputs& in, Settings settings, const SavedForBackward& saved) {
    return {in, BlendParams(in, settings), saved.records};
  }

  static void forward(const Driver& driver, const Inputs& in, Settings settings,
                      const SavedForBackward& saved, const Outputs& out) {
    const BlendParams params(in, settings);
    for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
      driver.rasterize(BlendPass<T, width()>{in, params, channels, saved.records, saved, out});
    });
    if (in.slots && (in.for_backward || out.hit_lists.ids)) {
      driver.rasterize(TrackPass<T>{in, params, saved.records, saved.slot_table, out.hit_lists});
    }
  }

  static void backward(const Driver& driver, const Inputs& in, Settings settings,
                       const SavedForBackward& saved, const BackwardScratch& scratch, const Gradients& grad) {
    const RecomputeForward<T> recompute = {BlendParams(in, settings), saved.records, saved.pixel_rays,
                                           saved.slot_table, in.slots > 0};
    const bool with_depth = grad.depth;
    driver.for_each_packet(BackwardSetup<T>{in, saved, scratch, grad});
    if (with_depth || in.slots || in.extra_channels()) {
      driver.gather(HitGather<T, kGeneral>{recompute, in, scratch, with_depth});
    } else {
      driver.gather(HitGather<T, kCommon>{recompute, in, scratch, with_depth});
    }
    if (grad.cameras || grad.pixel_counts)
      driver.gather(HitGather<T, kIntrinsics>{recompute, in, scratch, with_depth});
    gather_extra_channels(driver, in, recompute, scratch.grad_extra, grad);
    driver.for_each_primitive(
        grad.cameras, ProjectBackward{in, saved.records, scratch.sums, scratch.intrinsics_sums, grad});
  }
};

}  // namespace rk::spheres
