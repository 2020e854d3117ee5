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
unsigned still_open(const TileOf<Blending<Floats, C>>& pixels, unsigned patches) {
  unsigned open = 0;
  for_each_bit(patches, [&](int patch) {
    Ints stopped = ~Ints{};
    for (const auto& row : pixels[patch]) stopped &= row.stopped();
    open |= unsigned(lane_bits(~stopped) != 0) << patch;
  });
  return open;
}

template <int C, bool Limited>
void blend_tile(const BlendInputs& in, Channels channels, const TileLists& lists, int tile,
                const Blended& out) {
  const TileGrid::Corner corner = in.grid.corner(tile);
  const int begin = lists.starts[tile], end = lists.starts[tile + 1],
            color_shift = in.color_shift(corner.picture);
  TileOf<Blending<Floats, C>> pixels;
  for (int patch = 0; patch < kPatches; ++patch) {
    const TileGrid::Corner at = in.grid.corner(tile, patch);
    for (int row = 0; row < kPatch; ++row) {
      const float inside = at.y + row < in.grid.height ? in.grid.width - at.x : 0;
      pixels[patch][row] = Blending<Floats, C>::start(kLaneIndex < inside);
    }
  }

  TileOf<Floats> limits = {};
  if (Limited) {
    for_each_pixel(in.grid, corner, [&](int patch, int row, int lane, size_t pixel) {
      limits[patch][row][lane] = in.limits[pixel];
    });
  }

  unsigned open = (1u << kPatches) - 1;
  for (int place = begin; place < end && open; ++place) {
    prefetch(in, color_shift, lists.pairs.items[lesser(place + kPrefetch, end - 1)]);
    if (const unsigned patches = lists.pairs.keys[place] & open) {
      const TileLayer<C> entry(in, channels, corner, color_shift, lists.pairs.items[place], place);
      for_each_bit(patches, [&](int patch) {
        entry.for_each_row(patch, [&](int row, float, const auto& sample) {
          if (Limited) pixels[patch][row].stop_at(entry.layer, limits[patch][row]);
          pixels[patch][row].add(entry.layer, sample);
        });
      });
    }
    if (place % kStride == 0) open = still_open(pixels, open);
  }

  for_each_pixel(in.grid, corner, [&](int patch, int row, int lane, size_t pixel) {
    pixels[patch][row].write(in, channels, corner.picture, pixel, end, out,
                             [&](const Floats& v) { return v[lane]; });
  });
}

}  // namespace

template struct Lister<Cpu>;

template <>
void Blender<Cpu>::forward(const BlendInputs& in, const TileLists& lists, const Blended& out) const {
  for_each_pass(in.channels, [&](auto width, Channels channels) {
    parallel_for(device.threads, in.grid.tiles(), [&](int tile) {
      in.limits ? blend_tile<width(), true>(in, channels, lists, tile, out)
                : blend_tile<width(), false>(in, channels, lists, tile, out);
    });
  });
}

}  // namespace rk::gaussians3d
