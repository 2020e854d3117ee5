// The forward rasteriser of 3D Gaussians on the CPU (gsplat: rasterize_to_pixels). A thread composites a
// tile, front to back, until all its pixels have stopped.
#pragma once

#include "gaussians3d/tile_cpu.h"

namespace rk::gaussians3d::cpu {

// Entries between two checks of which patches have stopped.
constexpr int kStopCheckInterval = 32;

// Returns the bits of `patches` in which some pixel has not stopped.
template <class V, int C>
unsigned active_patches(const TileArray<V, ForwardState<V, C>>& pixels, unsigned patches) {
  unsigned active = 0;
  for_each_bit(patches, [&](int patch) {
    auto stopped = pixels[patch][0].stopped();
    for (const auto& vector : pixels[patch]) stopped &= vector.stopped();
    active |= unsigned(!all_lanes(stopped)) << patch;
  });
  return active;
}

template <class V, int C, class Options>
void rasterize_fwd_tile(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists, int tile,
                        const RasterizeOutputs& out) {
  using Layout = PatchLayout<V>;
  const TileGrid::Corner corner = in.grid.corner(tile);
  const int begin = lists.starts[tile], end = lists.starts[tile + 1],
            color_offset = in.color_offset(corner.image);
  TileArray<V, ForwardState<V, C>> pixels;
  for (int patch = 0; patch < kPatchesPerTile; ++patch) {
    for (int vector = 0; vector < Layout::kVectors; ++vector) {
      const V rows = V{} + Layout::rows(patch, vector);
      pixels[patch][vector] =
          ForwardState<V, C>::initial(Layout::columns(patch) < float(in.grid.width - corner.x) &&
                                      rows < float(in.grid.height - corner.y));
    }
  }

  TileArray<V, V> depth_limits = {};
  if (Options::kHasDepthLimits) {
    for_each_pixel<V>(in.grid, corner, [&](int patch, int vector, int lane, size_t pixel) {
      depth_limits[patch][vector][lane] = in.depth_limits[pixel];
    });
  }

  unsigned active = (1u << kPatchesPerTile) - 1;
  for (int list_index = begin; list_index < end && active; ++list_index) {
    prefetch(in, color_offset, lists.isects.ids[vmin(list_index + kPrefetch, end - 1)]);
    if (const unsigned patches = lists.isects.keys[list_index] & active) {
      const TileSplat<V, C> entry(in, channels, corner, color_offset, lists.isects.ids[list_index],
                                  list_index);
      for_each_bit(patches, [&](int patch) {
        entry.for_each_vector(patch, [&](int vector, auto, const auto& sample) {
          ForwardState<V, C>& state = pixels[patch][vector];
          if (Options::kHasDepthLimits) state.stop_at_depth(entry.staged, depth_limits[patch][vector]);
          state.template composite<Options::kWithDepth>(entry.staged, sample);
        });
      });
    }
    if (list_index % kStopCheckInterval == 0) active = active_patches<V, C>(pixels, active);
  }

  for_each_pixel<V>(in.grid, corner, [&](int patch, int vector, int lane, size_t pixel) {
    pixels[patch][vector].write(in, channels, corner.image, pixel, end, out,
                                [&](const V& v) { return v[lane]; });
  });
}

// The same for up to three channels; see rasterize_avx512.cpp.
void rasterize_fwd_tile_avx512(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists,
                               int tile, const RasterizeOutputs& out);

}  // namespace rk::gaussians3d::cpu
