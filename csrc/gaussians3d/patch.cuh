// A warp blends one 8x8 patch, on its own. A lane has two pixels side by side.
#pragma once

#include "core/patch_iterator.cuh"
#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d::cuda {

constexpr int kPixelsPerLane = 2, kLanesPerRow = kPatchSize / kPixelsPerLane;

// Falloffs have their origin at the patch's centre, where the first pixel's coordinates are these.
constexpr float kFirstOffset = .5f - kPatchSize / 2;

struct Patch {
  int tile, number;
  TileGrid::Corner corner;

  __device__ explicit Patch(const TileGrid& grid) {
    const unsigned warp = blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
    tile = warp / kPatchesPerTile, number = warp % kPatchesPerTile, corner = grid.corner(tile, number);
  }

  __device__ static int column(int pixel) { return lane_id() % kLanesPerRow * kPixelsPerLane + pixel; }
  __device__ static int row() { return lane_id() / kLanesPerRow; }
  __device__ static float x(int pixel) { return kFirstOffset + column(pixel); }
  __device__ static float y() { return kFirstOffset + row(); }

  __device__ bool inside(const TileGrid& grid, int pixel) const {
    return corner.x + column(pixel) < grid.width && corner.y + row() < grid.height;
  }
  __device__ size_t index(const TileGrid& grid, int pixel) const {
    return grid.pixel(corner.image, corner.x + column(pixel), corner.y + row());
  }

  // Each lane makes its entry into a layer, for all to read. Returns the origin's offset from its splat.
  template <int C>
  __device__ float2 stage(const RasterizeInputs& in, ChannelRange channels, int color_shift, ListEntry entry,
                          Layer<C>* layers) const {
    float2 offset = {};
    Layer<C> layer = Layer<C>::blank();
    if (entry.primitive >= 0) {
      const Splat splat = in.splats[entry.primitive];
      offset = {corner.x + kPatchSize / 2 - splat.x, corner.y + kPatchSize / 2 - splat.y};
      layer = Layer<C>::of(in, channels, splat, entry.primitive + color_shift, entry.list_index, offset.x,
                           offset.y);
    }
    layers[lane_id()] = layer;
    __syncwarp();
    return offset;
  }
};

template <class Kernel, class... Arguments>
void launch_patches(const Stream& stream, Kernel kernel, int warps, const TileGrid& grid,
                    const Arguments&... arguments) {
  stream.launch_blocks(kernel, grid.tiles() * (kPatchesPerTile / warps), warps * kWarpSize, arguments...);
}

}  // namespace rk::gaussians3d::cuda
