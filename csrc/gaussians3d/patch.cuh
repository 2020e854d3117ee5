// A warp blends one 8x8 patch, on its own. A lane has two pixels side by side.
#pragma once

#include "core/patch_iterator.cuh"
#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d::cuda {

constexpr int kPixelsPerLane = 2, kLanesPerRow = kPatch / kPixelsPerLane;

// Falloffs have their origin at the patch's centre, where the first pixel's coordinates are these.
constexpr float kFirstOffset = .5f - kPatch / 2;

struct Patch {
  int tile, number;
  TileGrid::Corner corner;

  __device__ explicit Patch(const TileGrid& grid) {
    const unsigned warp = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
    tile = warp / kPatches, number = warp % kPatches, corner = grid.corner(tile, number);
  }

  __device__ static int column(int pixel) { return lane_index() % kLanesPerRow * kPixelsPerLane + pixel; }
  __device__ static int row() { return lane_index() / kLanesPerRow; }
  __device__ static float x(int pixel) { return kFirstOffset + column(pixel); }
  __device__ static float y() { return kFirstOffset + row(); }

  __device__ bool inside(const TileGrid& grid, int pixel) const {
    return corner.x + column(pixel) < grid.width && corner.y + row() < grid.height;
  }
  __device__ size_t index(const TileGrid& grid, int pixel) const {
    return grid.pixel(corner.picture, corner.x + column(pixel), corner.y + row());
  }

  // Each lane makes its entry into a layer, for all to read. Returns the origin's offset from its splat.
  template <int C>
  __device__ float2 stage(const BlendInputs& in, Channels channels, int color_shift, ListEntry entry,
                          Layer<C>* layers) const {
    float2 offset = {};
    Layer<C> layer = Layer<C>::blank();
    if (entry.item >= 0) {
      const Splat splat = in.splats[entry.item];
      offset = {corner.x + kPatch / 2 - splat.x, corner.y + kPatch / 2 - splat.y};
      layer = Layer<C>::of(in, channels, splat, entry.item + color_shift, entry.place, offset.x, offset.y);
    }
    layers[lane_index()] = layer;
    __syncwarp();
    return offset;
  }
};

template <class Kernel, class... Arguments>
void launch_patches(const Stream& stream, Kernel kernel, int warps, const TileGrid& grid,
                    const Arguments&... arguments) {
  stream.launch_blocks(kernel, grid.tiles() * (kPatches / warps), warps * kWarp, arguments...);
}

}  // namespace rk::gaussians3d::cuda
