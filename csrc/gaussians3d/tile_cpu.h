// The CPU rasteriser's layout, forward and backward: a thread composites one tile, which stays in its cache,
// and a SIMD vector is one row of a patch.
#pragma once

#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d::cpu {

static_assert(kPatchSize == kLanes);

// The state of a tile's pixels, by patch and row.
template <class Pixels>
using TileArray = Pixels[kPatchesPerTile][kPatchSize];

// Calls visit(patch, row, lane, pixel) for the tile's pixels that are in the image.
template <class Visit>
void for_each_pixel(const TileGrid& grid, const TileGrid::Corner& corner, Visit visit) {
  const int width = vmin(kTileWidth, grid.width - corner.x),
            height = vmin(kTileHeight, grid.height - corner.y);
  for (int y = 0; y < height; ++y) {
    const size_t first = grid.pixel(corner.image, corner.x, corner.y + y);
    for (int x = 0; x < width; ++x)
      visit(y / kPatchSize * kPatchesX + x / kPatchSize, y % kPatchSize, x % kPatchSize, first + x);
  }
}

// An entry of a tile's list. The origin of its LocalConic is the tile's nearest point to the splat's centre.
template <int C>
class TileSplat {
 public:
  TileSplat(const RasterizeInputs& in, ChannelRange channels, const TileGrid::Corner& corner,
            int color_offset, int primitive, int list_index) {
    const Splat& splat = in.splats[primitive];
    const float x = splat.x - corner.x, y = splat.y - corner.y;
    origin_x_ = clamp(x, 0.f, float(kTileWidth)), origin_y_ = clamp(y, 0.f, float(kTileHeight));
    dx = origin_x_ - x, dy = origin_y_ - y;
    staged = StagedSplat<C>::from_splat(in, channels, splat, primitive + color_offset, list_index, dx, dy);
  }

  VFloat x(int patch) const { return kLaneIndex + (patch % kPatchesX * kPatchSize + .5f - origin_x_); }

  // Calls visit(row, y, sample) for the patch's rows. A sample is a long dependency chain, so all are started
  // first.
  template <class Visit>
  void for_each_row(int patch, Visit visit) const {
    const VFloat xs = x(patch), ys = kLaneIndex + (patch / kPatchesX * kPatchSize + .5f - origin_y_);
    Sample<VFloat> samples[kPatchSize];
#pragma GCC unroll 8
    for (int row = 0; row < kPatchSize; ++row) samples[row] = staged.local_conic.at(xs, ys[row]);
#pragma GCC unroll 8
    for (int row = 0; row < kPatchSize; ++row) visit(row, ys[row], samples[row]);
  }

  StagedSplat<C> staged;
  float dx, dy;

 private:
  float origin_x_, origin_y_;
};

// The prefetch distance, in entries. A list's splats are scattered in memory.
constexpr int kPrefetch = 8;

inline void prefetch(const RasterizeInputs& in, int color_offset, int primitive) {
  __builtin_prefetch(in.splats + primitive),
      __builtin_prefetch(in.colors + size_t(primitive + color_offset) * in.channels);
}

}  // namespace rk::gaussians3d::cpu
