// Writing and reading the segments of segments.h. Every lane of a warp makes each call.
#pragma once

#include "gaussians3d/patch.cuh"

namespace rk::gaussians3d::cuda {

using SavedState = ForwardState<float, SavedPatch::kChannels>;

// The calling lane's pixels in one plane of a saved patch.
__device__ inline float2& lane_pixels(SavedPatch& saved, int plane) {
  return reinterpret_cast<float2*>(saved.planes[plane])[lane_id()];
}

// Returns a free slot, or -1 if the pool has run out.
__device__ inline int take_slot(const SegmentPool& pool) {
  const int slot = warp_shuffle(lane_id() == 0 ? atomicAdd(pool.num_used, 1) : 0, 0);
  return slot < pool.slots ? slot : -1;
}

__device__ inline void save_segment(const SegmentPool& pool, int slot, const Segment& segment,
                                    const SavedState* pixels) {
  if (slot < 0) return;
  if (lane_id() == 0) pool.segments[slot] = segment;
  SavedPatch& saved = pool.saved[slot];
  lane_pixels(saved, 0) = {pixels[0].transmittance, pixels[1].transmittance};
#pragma unroll
  for (int k = 0; k <= SavedPatch::kChannels; ++k)
    lane_pixels(saved, 1 + k) = {pixels[0].sums[k], pixels[1].sums[k]};
}

// Cuts a list that one warp composites into segments of equally many splats.
class SegmentWriter {
  static constexpr int kMinLength = 128;

 public:
  __device__ SegmentWriter(const SegmentPool& pool, const TileLists& lists, const TileGrid& grid,
                           const Patch& patch)
      : pool_(pool), segment_{.patch = patch.index(), .end = lists.starts[patch.tile], .final_slot = -1} {
    // An intersection touches about four patches, so this length leaves the pool a slot for each segment.
    batches_ = remaining_ =
        pool.slots ? vmax(kMinLength, lists.starts[grid.tiles()] / pool.slots * 4) / kWarpSize : -1;
  }

  // Comes before each batch of 32 splats, given the lane's entry in it.
  __device__ void next_batch(const SavedState* pixels, ListEntry entry) {
    if (remaining_-- != 0) return;
    if (segment_.final_slot < 0) segment_.final_slot = take_slot(pool_);
    segment_.begin = segment_.end, segment_.end = warp_shuffle(entry.list_index, 0),
    remaining_ = batches_ - 1;
    save_segment(pool_, take_slot(pool_), segment_, pixels);
  }

  __device__ void finish(const SavedState* pixels) const {
    if (pool_.slots && lane_id() == 0) pool_.last_begins[segment_.patch] = segment_.end;
    save_segment(pool_, segment_.final_slot, {}, pixels);
  }

 private:
  const SegmentPool& pool_;
  Segment segment_;
  int batches_, remaining_;
};

// A backward warp's range of a list: a slot of the pool, or else what follows a patch's last slot. `end` may
// be past the pixels' stops, and `final_slot` is negative for the second kind.
__device__ inline Segment find_segment(const SegmentPool& pool, const TileLists& lists, int warp) {
  const int num_used = pool.slots ? *pool.num_used : 0;
  const bool is_cut = pool.slots && num_used <= pool.slots;
  if (warp < pool.slots) return is_cut && warp < num_used ? pool.segments[warp] : Segment{};
  const int patch = Patch::at_rank(lists, warp - pool.slots), tile = patch / kPatchesPerTile;
  return {patch, is_cut ? pool.last_begins[patch] : lists.starts[tile], lists.starts[tile + 1], -1};
}

// Moves the lane's pixels from behind their last splats to the end of a slot's segment.
__device__ inline void restore_segment(const SegmentPool& pool, int slot, int final_slot,
                                       BackwardState<float, SavedPatch::kChannels>* pixels) {
  SavedPatch &here = pool.saved[slot], &last = pool.saved[final_slot];
  float sums_behind[kPixelsPerLane][SavedPatch::kChannels + 1];
#pragma unroll
  for (int k = 0; k <= SavedPatch::kChannels; ++k) {
    const float2 in_front = lane_pixels(here, 1 + k), all = lane_pixels(last, 1 + k);
    sums_behind[0][k] = all.x - in_front.x, sums_behind[1][k] = all.y - in_front.y;
  }
  const float2 transmittance = lane_pixels(here, 0);
  pixels[0].skip_to(transmittance.x, sums_behind[0]), pixels[1].skip_to(transmittance.y, sums_behind[1]);
}

}  // namespace rk::gaussians3d::cuda
