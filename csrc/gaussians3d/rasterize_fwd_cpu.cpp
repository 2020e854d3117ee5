// The forward rasteriser of 3D Gaussians on the CPU (gsplat: rasterize_to_pixels). A thread composites a
// tile, front to back, until all its pixels have stopped.
#include "core/tile_binning_cpu.h"
#include "gaussians3d/binning.h"
#include "gaussians3d/tile_cpu.h"

namespace rk::gaussians3d {

using namespace cpu;

namespace {

// Entries between two checks of which patches have stopped.
constexpr int kStopCheckInterval = 32;

// Returns the bits of `patches` in which some pixel has not stopped.
template <int C>
unsigned active_patches(const TileArray<ForwardState<VFloat, C>>& pixels, unsigned patches) {
  unsigned active = 0;
  for_each_bit(patches, [&](int patch) {
    VInt stopped = ~VInt{};
    for (const auto& row : pixels[patch]) stopped &= row.stopped();
    active |= unsigned(movemask(~stopped) != 0) << patch;
  });
  return active;
}

template <int C, bool HasDepthLimits>
void rasterize_fwd_tile(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists, int tile,
                        const RasterizeOutputs& out) {
  const TileGrid::Corner corner = in.grid.corner(tile);
  const int begin = lists.starts[tile], end = lists.starts[tile + 1],
            color_offset = in.color_offset(corner.image);
  TileArray<ForwardState<VFloat, C>> pixels;
  for (int patch = 0; patch < kPatchesPerTile; ++patch) {
    const TileGrid::Corner at = in.grid.corner(tile, patch);
    for (int row = 0; row < kPatchSize; ++row) {
      const float inside = at.y + row < in.grid.height ? in.grid.width - at.x : 0;
      pixels[patch][row] = ForwardState<VFloat, C>::initial(kLaneIndex < inside);
    }
  }

  TileArray<VFloat> depth_limits = {};
  if (HasDepthLimits) {
    for_each_pixel(in.grid, corner, [&](int patch, int row, int lane, size_t pixel) {
      depth_limits[patch][row][lane] = in.depth_limits[pixel];
    });
  }

  unsigned active = (1u << kPatchesPerTile) - 1;
  for (int list_index = begin; list_index < end && active; ++list_index) {
    prefetch(in, color_offset, lists.isects.ids[vmin(list_index + kPrefetch, end - 1)]);
    if (const unsigned patches = lists.isects.keys[list_index] & active) {
      const TileSplat<C> entry(in, channels, corner, color_offset, lists.isects.ids[list_index], list_index);
      for_each_bit(patches, [&](int patch) {
        entry.for_each_row(patch, [&](int row, float, const auto& sample) {
          if (HasDepthLimits) pixels[patch][row].stop_at_depth(entry.staged, depth_limits[patch][row]);
          pixels[patch][row].composite(entry.staged, sample);
        });
      });
    }
    if (list_index % kStopCheckInterval == 0) active = active_patches(pixels, active);
  }

  for_each_pixel(in.grid, corner, [&](int patch, int row, int lane, size_t pixel) {
    pixels[patch][row].write(in, channels, corner.image, pixel, end, out,
                             [&](const VFloat& v) { return v[lane]; });
  });
}

}  // namespace

template struct TileBinner<Cpu>;

template <>
void Rasterizer<Cpu>::forward(const RasterizeInputs& in, const TileLists& lists,
                              const RasterizeOutputs& out) const {
  for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
    parallel_for(device.threads, in.grid.tiles(), [&](int tile) {
      in.depth_limits ? rasterize_fwd_tile<width(), true>(in, channels, lists, tile, out)
                      : rasterize_fwd_tile<width(), false>(in, channels, lists, tile, out);
    });
  });
}

}  // namespace rk::gaussians3d
