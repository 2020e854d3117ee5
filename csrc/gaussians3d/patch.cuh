// The CUDA rasteriser's thread layout, forward and backward: each warp composites one 8x8 patch on its own,
// and a lane has two pixels side by side.
#pragma once

#include "core/patch_iterator.cuh"
#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d::cuda {

constexpr int kPixelsPerLane = 2, kLanesPerRow = kPatchSize / kPixelsPerLane;

// The first pixel's coordinates relative to the patch's centre, which is the origin of each LocalConic.
constexpr float kFirstOffset = .5f - kPatchSize / 2;

// The calling warp's patch, and the calling lane's pixels in it.
struct Patch {
  int tile, index_in_tile;
  TileGrid::Corner corner;

  __device__ Patch(const TileGrid& grid, unsigned index)
      : tile(index / kPatchesPerTile),
        index_in_tile(index % kPatchesPerTile),
        corner(grid.corner(tile, index_in_tile)) {}

  // The index of the patch with this rank, when the tiles with the longest lists come first.
  __device__ static unsigned at_rank(const TileLists& lists, unsigned rank) {
    return lists.order ? lists.order[rank / kPatchesPerTile] * kPatchesPerTile + rank % kPatchesPerTile
                       : rank;
  }
  __device__ int index() const { return tile * kPatchesPerTile + index_in_tile; }

  __device__ static int column(int pixel) { return lane_id() % kLanesPerRow * kPixelsPerLane + pixel; }
  __device__ static int row() { return lane_id() / kLanesPerRow; }
  __device__ static float x(int pixel) { return kFirstOffset + column(pixel); }
  __device__ static float y() { return kFirstOffset + row(); }

  __device__ bool inside(const TileGrid& grid, int pixel) const {
    return corner.x + column(pixel) < grid.width && corner.y + row() < grid.height;
  }
  __device__ size_t pixel_index(const TileGrid& grid, int pixel) const {
    return grid.pixel(corner.image, corner.x + column(pixel), corner.y + row());
  }

  // Stages each lane's entry in shared memory, for the warp to read. Returns the origin's offset from its
  // splat.
  template <int C>
  __device__ float2 stage(const RasterizeInputs& in, ChannelRange channels, int color_offset, ListEntry entry,
                          StagedSplat<C>* staged_splats) const {
    float2 offset = {};
    StagedSplat<C> staged = StagedSplat<C>::padding();
    if (entry.primitive >= 0) {
      const Splat splat = in.splats[entry.primitive];
      offset = {corner.x + kPatchSize / 2 - splat.x, corner.y + kPatchSize / 2 - splat.y};
      staged = StagedSplat<C>::from_splat(in, channels, splat, entry.primitive + color_offset,
                                          entry.list_index, offset.x, offset.y);
    }
    staged_splats[lane_id()] = staged;
    __syncwarp();
    return offset;
  }
};

}  // namespace rk::gaussians3d::cuda
