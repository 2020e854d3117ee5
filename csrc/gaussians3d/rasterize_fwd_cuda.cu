// The forward rasteriser of 3D Gaussians on CUDA (gsplat: rasterize_to_pixels). A warp composites a patch,
// front to back, 32 staged splats at a time, until all its pixels have stopped. The few lists that would
// outlast all the others are composited by a whole block for each patch.
#include "core/tile_binning.cuh"
#include "gaussians3d/binning.h"
#include "gaussians3d/segments.cuh"

namespace rk::gaussians3d {

using namespace cuda;

namespace {

constexpr int kForwardWarps = 4;

// Splats between two checks of whether all the pixels have stopped.
template <int C>
constexpr int kStopCheckInterval = C < kMaxPassChannels ? 8 : 2;

// A tile is heavy if its list has over kMinHeavyLength entries, and over 1 / kMaxHeavyTiles of them all.
// Sharing a list among warps takes up to twice the instructions, so it pays only for so few.
constexpr int kMinHeavyLength = 4096, kMaxHeavyTiles = 160, kChunkLength = 512;

template <int C, class Options>
constexpr bool kSplitsHeavyTiles = C == SavedPatch::kChannels && !Options::kHasDepthLimits;

__device__ bool is_heavy(const TileGrid& grid, const TileLists& lists, int tile) {
  return lists.starts[tile + 1] - lists.starts[tile] >
         vmax(kMinHeavyLength, lists.starts[grid.tiles()] / kMaxHeavyTiles);
}

// A warp's shared memory.
template <int C>
struct SharedStorage {
  StagedSplat<C> staged_splats[kWarpSize];
  PatchIterator<1>::Queue queue;
};

// Composites the patch's entries among the list indices [begin, end) into the lane's pixels. It calls
// on_batch(entry) before each 32 of them.
template <int C, class Options, class OnBatch>
__device__ void composite_range(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists,
                                const Patch& patch, int begin, int end, SharedStorage<C>& storage,
                                ForwardState<float, C>* pixels, OnBatch on_batch) {
  PatchIterator<1> iterator(lists, begin, end, patch.index_in_tile, storage.queue);
  const int color_offset = in.color_offset(patch.corner.image);
  const float x[kPixelsPerLane] = {Patch::x(0), Patch::x(1)}, y = Patch::y();
  float depth_limits[kPixelsPerLane] = {};
  for (int p = 0; Options::kHasDepthLimits && p < kPixelsPerLane; ++p) {
    if (patch.inside(in.grid, p)) depth_limits[p] = in.depth_limits[patch.pixel_index(in.grid, p)];
  }
  // Most of a list lies before any pixel's stop. So groups of splats are composited without checking for one,
  // until that turns out wrong. The group is then done again.
  bool speculates = C == 3 && !Options::kHasDepthLimits;
  for (bool stopped = false; !stopped;) {
    ListEntry entry;
    const int count = iterator.next(entry);
    if (count == 0) break;
    on_batch(entry);
    patch.stage(in, channels, color_offset, entry, storage.staged_splats);
    int first = 0;
    for (; speculates && first < count; first += kStopCheckInterval<C>) {
      ForwardState<float, C> next[kPixelsPerLane] = {pixels[0], pixels[1]};
#pragma unroll
      for (int k = 0; k < kStopCheckInterval<C>; ++k) {
        const StagedSplat<C> staged = storage.staged_splats[first + k];
        for (int p = 0; p < kPixelsPerLane; ++p)
          next[p].template composite_unchecked<Options::kWithDepth>(staged, staged.local_conic.at(x[p], y));
      }
      speculates =
          __all_sync(kFullMask, vmin(next[0].transmittance, next[1].transmittance) > kMinTransmittance);
      if (!speculates) break;
      pixels[0] = next[0], pixels[1] = next[1];
    }
    for (; first < count && !stopped; first += kStopCheckInterval<C>) {
#pragma unroll
      for (int k = 0; k < kStopCheckInterval<C>; ++k) {
        const StagedSplat<C> staged = storage.staged_splats[first + k];
        for (int p = 0; p < kPixelsPerLane; ++p) {
          if (Options::kHasDepthLimits) pixels[p].stop_at_depth(staged, depth_limits[p]);
          pixels[p].template composite<Options::kWithDepth>(staged, staged.local_conic.at(x[p], y));
        }
      }
      stopped = __all_sync(kFullMask, pixels[0].stopped() && pixels[1].stopped());
    }
  }
}

template <int C>
__device__ void write_pixels(const RasterizeInputs& in, ChannelRange channels, const Patch& patch, int end,
                             const ForwardState<float, C>* pixels, const RasterizeOutputs& out) {
#pragma unroll
  for (int p = 0; p < kPixelsPerLane; ++p) {
    if (!patch.inside(in.grid, p)) continue;
    pixels[p].write(in, channels, patch.corner.image, patch.pixel_index(in.grid, p), end, out,
                    [](float v) { return v; });
  }
}

// Composites a heavy tile's patch with all the block's warps, in rounds of one chunk of the list each.
//
// A warp first composites its chunk as if nothing lay in front. The product of the earlier chunks'
// transmittances then attenuates that, and tells which pixels stop within the chunk. For those alone, it is
// composited again. Each chunk is also a segment for the backward pass.
template <class Options>
__device__ void composite_heavy_patch(const RasterizeInputs& in, ChannelRange channels,
                                      const TileLists& lists, const Patch& patch,
                                      SharedStorage<SavedPatch::kChannels>& storage,
                                      const RasterizeOutputs& out) {
  __shared__ SavedState totals[kPixelsPerLane][kWarpSize], chunks[kForwardWarps][kPixelsPerLane][kWarpSize];
  __shared__ float transmittances[kForwardWarps][kPixelsPerLane][kWarpSize];
  __shared__ int final_slot;
  const int warp = threadIdx.x / kWarpSize, lane = lane_id(), list_end = lists.ends[patch.tile];
  SavedState pixels[kPixelsPerLane];
  if (warp == 0) {
    for (int p = 0; p < kPixelsPerLane; ++p) totals[p][lane] = SavedState::initial(patch.inside(in.grid, p));
    const int slot = in.pool.slots ? take_slot(in.pool) : -1;
    if (lane == 0) final_slot = slot;
  }
  __syncthreads();
  for (int round = lists.starts[patch.tile]; round < list_end; round += kForwardWarps * kChunkLength) {
    if (__all_sync(kFullMask, totals[0][lane].stopped() && totals[1][lane].stopped())) break;
    const int begin = vmin(round + warp * kChunkLength, list_end), end = vmin(begin + kChunkLength, list_end);
    const auto composite = [&] {
      composite_range<SavedPatch::kChannels, Options>(in, channels, lists, patch, begin, end, storage, pixels,
                                                      [](ListEntry) {});
    };
    for (int p = 0; p < kPixelsPerLane; ++p) pixels[p] = SavedState::initial(!totals[p][lane].stopped());
    composite();
    for (int p = 0; p < kPixelsPerLane; ++p)
      transmittances[warp][p][lane] = pixels[p].stopped() ? 0.f : pixels[p].transmittance;
    __syncthreads();

    bool enters = false, stops[kPixelsPerLane];
    for (int p = 0; p < kPixelsPerLane; ++p) {
      float in_front = totals[p][lane].stopped() ? 0.f : totals[p][lane].transmittance;
      for (int earlier = 0; earlier < warp; ++earlier) in_front *= transmittances[earlier][p][lane];
      enters |= in_front > kMinTransmittance;
      stops[p] =
          in_front > kMinTransmittance && in_front * transmittances[warp][p][lane] <= kMinTransmittance;
      pixels[p].attenuate(in_front), chunks[warp][p][lane] = pixels[p];
      pixels[p] = SavedState::initial(stops[p]);
      if (stops[p]) pixels[p].transmittance = in_front;
    }
    if (__any_sync(kFullMask, stops[0] || stops[1])) composite();
    for (int p = 0; p < kPixelsPerLane; ++p) {
      // Rounding may have left a pixel just short of its stop.
      if (!pixels[p].stopped()) pixels[p].threshold = encode_list_index(end);
      if (stops[p]) chunks[warp][p][lane] = pixels[p];
      pixels[p] = totals[p][lane];
    }
    __syncthreads();

    for (int p = 0; p < kPixelsPerLane; ++p) {
      for (int chunk = 0; chunk <= warp && !pixels[p].stopped(); ++chunk)
        pixels[p].append(chunks[chunk][p][lane]);
      if (warp == kForwardWarps - 1) totals[p][lane] = pixels[p];
    }
    if (final_slot >= 0 && begin < end && __any_sync(kFullMask, enters))
      save_segment(in.pool, take_slot(in.pool), {patch.index(), begin, end, final_slot}, pixels);
    __syncthreads();
  }
  if (warp != 0) return;
  pixels[0] = totals[0][lane], pixels[1] = totals[1][lane];
  if (in.pool.slots && lane == 0) in.pool.last_begins[patch.index()] = lists.starts[patch.tile + 1];
  save_segment(in.pool, final_slot, {}, pixels);
  write_pixels(in, channels, patch, list_end, pixels, out);
}

// The first `heavy_blocks` blocks each take a patch of the tiles with the longest lists, if its tile is
// heavy. The others' warps take all the remaining patches.
template <int C, class Options>
__global__ void __launch_bounds__(kForwardWarps* kWarpSize, C == 3 ? 6 : 1)
    rasterize_fwd_kernel(const __grid_constant__ RasterizeInputs in, ChannelRange channels, TileLists lists,
                         RasterizeOutputs out, int heavy_blocks) {
  __shared__ SharedStorage<C> warp_storage[kForwardWarps];
  const int warp = threadIdx.x / kWarpSize;
  const bool is_for_heavy = blockIdx.x < heavy_blocks;
  const Patch patch(
      in.grid,
      Patch::at_rank(lists, is_for_heavy ? blockIdx.x : (blockIdx.x - heavy_blocks) * kForwardWarps + warp));
  if constexpr (kSplitsHeavyTiles<C, Options>) {
    if (heavy_blocks && is_heavy(in.grid, lists, patch.tile) != is_for_heavy) return;
    if (is_for_heavy)
      return composite_heavy_patch<Options>(in, channels, lists, patch, warp_storage[warp], out);
  }
  using Pixel = ForwardState<float, C>;
  Pixel pixels[kPixelsPerLane] = {Pixel::initial(patch.inside(in.grid, 0)),
                                  Pixel::initial(patch.inside(in.grid, 1))};
  const int end = lists.ends[patch.tile];
  SegmentWriter segments(in.pool, lists, in.grid, patch);
  composite_range<C, Options>(in, channels, lists, patch, lists.starts[patch.tile], end, warp_storage[warp],
                              pixels, [&](ListEntry entry) {
                                if constexpr (C == SavedPatch::kChannels) segments.next_batch(pixels, entry);
                              });
  if constexpr (C == SavedPatch::kChannels) segments.finish(pixels);
  write_pixels(in, channels, patch, end, pixels, out);
}

}  // namespace

template struct TileBinner<Cuda>;

template <>
void Rasterizer<Cuda>::forward(const RasterizeInputs& in, const TileLists& lists,
                               const RasterizeOutputs& out) const {
  const Stream stream(device);
  if (in.pool.slots) stream.clear(in.pool.num_used, sizeof(int));
  for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
    constexpr int C = decltype(width)::value;
    with_options<C>(in, out, [&]<class Options>(Options) {
      // The order is to a quarter of an octave, so a heavy tile's rank is under 2^(1/4) kMaxHeavyTiles.
      const int heavy_tiles =
          kSplitsHeavyTiles<C, Options> && lists.order ? vmin(kMaxHeavyTiles * 5 / 4, in.grid.tiles()) : 0;
      const int heavy_blocks = heavy_tiles * kPatchesPerTile,
                others = in.grid.tiles() * (kPatchesPerTile / kForwardWarps);
      stream.launch_blocks(rasterize_fwd_kernel<C, Options>, heavy_blocks + others, kForwardWarps * kWarpSize,
                           in, channels, lists, out, heavy_blocks);
    });
  });
}

}  // namespace rk::gaussians3d
