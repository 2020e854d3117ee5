// Load balancing for the backward rasteriser on CUDA: long lists are cut into segments, which run in
// parallel.
//
// Each time a warp of the forward pass has composited a segment's worth of splats, it saves its pixels' state
// in a slot of a pool. The backward pass gives each slot a warp, which starts from that state. What follows a
// patch's last slot is left to the patch's own warp. If the pool runs out, no list is cut, so that the
// gradients do not depend on which warps came first.
#pragma once

#include "core/tile_binning.h"

namespace rk::gaussians3d {

// A range of list indices of one patch.
struct alignas(16) Segment {
  int patch, begin, end;
  int final_slot;  // has the patch's state after its last splat, and an empty range
};

// A patch's state at a segment's end: the transmittance, and the sums of three colours and of depth.
struct alignas(16) SavedPatch {
  static constexpr int kChannels = 3;
  float planes[kChannels + 2][kPatchSize * kPatchSize];
};

struct SegmentPool {
  int slots = 0;  // none if the lists are not cut
  int* num_used;
  int* last_begins;  // for each patch, where its last segment begins
  Segment* segments;
  SavedPatch* saved;

  SegmentPool() = default;

  SegmentPool(Arena& arena, const Device& device, const TileGrid& grid, int channels) {
    constexpr int kPrimitivesPerSlot = 16, kMinSlots = 1 << 11, kMaxSlots = 1 << 13, kMinCount = 256;
    if (!device.is_cuda() || channels > SavedPatch::kChannels || grid.count < kMinCount) return;
    slots = clamp(grid.primitives() / kPrimitivesPerSlot, kMinSlots, kMaxSlots);
    num_used = arena.allocate<int>(1);
    last_begins = arena.allocate<int>(size_t(grid.tiles()) * kPatchesPerTile);
    segments = arena.allocate<Segment>(slots), saved = arena.allocate<SavedPatch>(slots);
  }
};

}  // namespace rk::gaussians3d
