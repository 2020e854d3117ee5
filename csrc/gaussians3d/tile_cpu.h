// The CPU rasteriser's layout, forward and backward: a thread composites one tile, which stays in its cache,
// and a SIMD vector V is one row of a patch, or two with AVX-512.
#pragma once

#include <utility>

#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d::cpu {

static_assert(kPatchSize == kLanes);

// The pixels of a patch, in vectors.
template <class V>
struct PatchLayout {
  static constexpr int kRows = sizeof(V) / sizeof(VFloat), kVectors = kPatchSize / kRows;

  // Each lane's column and row in the tile. The second is one float if all the lanes share it.
  static V columns(int patch) {
    return lanes([](int lane) { return lane % kPatchSize; }) + float(patch % kPatchesX * kPatchSize);
  }
  static auto rows(int patch, int vector) {
    const float first = patch / kPatchesX * kPatchSize + vector * kRows;
    if constexpr (kRows == 1) {
      return first;
    } else {
      return lanes([](int lane) { return lane / kPatchSize; }) + first;
    }
  }

 private:
  template <class Value>
  static V lanes(Value value) {
    return [&]<int... Lanes>(std::integer_sequence<int, Lanes...>) {
      return V{float(value(Lanes))...};
    }(std::make_integer_sequence<int, kRows * kPatchSize>{});
  }
};

// The state of a tile's pixels, by patch and vector.
template <class V, class Pixels>
using TileArray = Pixels[kPatchesPerTile][PatchLayout<V>::kVectors];

// Calls visit(patch, vector, lane, pixel) for the tile's pixels that are in the image.
template <class V, class Visit>
void for_each_pixel(const TileGrid& grid, const TileGrid::Corner& corner, Visit visit) {
  const int width = vmin(kTileWidth, grid.width - corner.x),
            height = vmin(kTileHeight, grid.height - corner.y);
  for (int y = 0; y < height; ++y) {
    const size_t first = grid.pixel(corner.image, corner.x, corner.y + y);
    for (int x = 0; x < width; ++x) {
      constexpr int kRows = PatchLayout<V>::kRows;
      visit(y / kPatchSize * kPatchesX + x / kPatchSize, y % kPatchSize / kRows,
            y % kRows * kPatchSize + x % kPatchSize, first + x);
    }
  }
}

// An entry of a tile's list. The origin of its LocalConic is the tile's nearest point to the splat's centre.
template <class V, int C>
class TileSplat {
  using Layout = PatchLayout<V>;

 public:
  TileSplat(const RasterizeInputs& in, ChannelRange channels, const TileGrid::Corner& corner,
            int color_offset, int primitive, int list_index) {
    const Splat& splat = in.splats[primitive];
    const float x = splat.x - corner.x, y = splat.y - corner.y;
    origin_x_ = clamp(x, 0.f, float(kTileWidth)), origin_y_ = clamp(y, 0.f, float(kTileHeight));
    dx = origin_x_ - x, dy = origin_y_ - y;
    staged = StagedSplat<C>::from_splat(in, channels, splat, primitive + color_offset, list_index, dx, dy);
  }

  V x(int patch) const { return Layout::columns(patch) + (.5f - origin_x_); }

  // Calls visit(vector, y, sample) for the patch's vectors. A sample is a long dependency chain, so all are
  // started first.
  template <class Visit>
  void for_each_vector(int patch, Visit visit) const {
    const V xs = x(patch);
    const auto first_y = Layout::rows(patch, 0) + (.5f - origin_y_);
    const auto y = [&](int vector) { return first_y + float(vector * Layout::kRows); };
    Sample<V> samples[Layout::kVectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < Layout::kVectors; ++vector)
      samples[vector] = staged.local_conic.at(xs, y(vector));
#pragma GCC unroll 8
    for (int vector = 0; vector < Layout::kVectors; ++vector) visit(vector, y(vector), samples[vector]);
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
