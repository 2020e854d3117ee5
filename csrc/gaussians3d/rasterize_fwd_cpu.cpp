#include "core/tile_binning_cpu.h"
#include "gaussians3d/binning.h"
#include "gaussians3d/tile_cpu.h"

namespace rk::gaussians3d {

using namespace cpu;

namespace {

// Entries between two checks of which patches have stopped.
constexpr int kStride = 32;

// Those of `patches` in which some pixel has not stopped.
template <int C>
unsigned still_open(const TileOf<Blending<VFloat, C>>& pixels, unsigned patches) {
  unsigned open = 0;
  for_each_bit(patches, [&](int patch) {
    VInt stopped = ~VInt{};
    for (const auto& row : pixels[patch]) stopped &= row.stopped();
    open |= unsigned(movemask(~stopped) != 0) << patch;
  });
  return open;
}

template <int C, bool Limited>
void rasterize_fwd_tile(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists, int tile,
                        const RasterizeOutputs& out) {
  const TileGrid::Corner corner = in.grid.corner(tile);
  const int begin = lists.starts[tile], end = lists.starts[tile + 1],
            color_shift = in.color_shift(corner.image);
  TileOf<Blending<VFloat, C>> pixels;
  for (int patch = 0; patch < kPatchesPerTile; ++patch) {
    const TileGrid::Corner at = in.grid.corner(tile, patch);
    for (int row = 0; row < kPatchSize; ++row) {
      const float inside = at.y + row < in.grid.height ? in.grid.width - at.x : 0;
      pixels[patch][row] = Blending<VFloat, C>::start(kLaneIndex < inside);
    }
  }

  TileOf<VFloat> limits = {};
  if (Limited) {
    for_each_pixel(in.grid, corner, [&](int patch, int row, int lane, size_t pixel) {
      limits[patch][row][lane] = in.limits[pixel];
    });
  }

  unsigned open = (1u << kPatchesPerTile) - 1;
  for (int list_index = begin; list_index < end && open; ++list_index) {
    prefetch(in, color_shift, lists.isects.ids[vmin(list_index + kPrefetch, end - 1)]);
    if (const unsigned patches = lists.isects.keys[list_index] & open) {
      const TileLayer<C> entry(in, channels, corner, color_shift, lists.isects.ids[list_index], list_index);
      for_each_bit(patches, [&](int patch) {
        entry.for_each_row(patch, [&](int row, float, const auto& sample) {
          if (Limited) pixels[patch][row].stop_at(entry.layer, limits[patch][row]);
          pixels[patch][row].add(entry.layer, sample);
        });
      });
    }
    if (list_index % kStride == 0) open = still_open(pixels, open);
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
      in.limits ? rasterize_fwd_tile<width(), true>(in, channels, lists, tile, out)
                : rasterize_fwd_tile<width(), false>(in, channels, lists, tile, out);
    });
  });
}

}  // namespace rk::gaussians3d
