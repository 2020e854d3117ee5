// Tile binning of splats (gsplat: isect_tiles and isect_offset_encode). Defines the members of `TileBinner`
// over core/tile_binning.h, for a file that has included its backend's binning.
#pragma once

#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d {

// The last step of binning on the GPU; see cull_saturated_cuda.cu.
void cull_saturated_entries(const Device& device, const RasterizeInputs& in, const TileLists& lists);

template <class Backend>
size_t TileBinner<Backend>::count_bytes(const RasterizeInputs& in) const {
  return arena_bytes<TileBinningFor<Backend>>(in.grid);
}

template <class Backend>
int64_t TileBinner<Backend>::count_intersections(const RasterizeInputs& in, void* workspace) const {
  Arena arena(workspace);
  return TileBinningFor<Backend>(arena, in.grid)
      .count_intersections(device, Footprints{in, in.raw_colors}, in.has_depth_keys);
}

template <class Backend>
size_t TileBinner<Backend>::scratch_bytes(const RasterizeInputs& in, int num_isects) const {
  return arena_bytes<typename TileBinningFor<Backend>::TileSort>(in.grid, num_isects);
}

template <class Backend>
void TileBinner<Backend>::bin(const RasterizeInputs& in, void* workspace, void* scratch,
                              const TileLists& lists) const {
  Arena arena(workspace);
  TileBinningFor<Backend>(arena, in.grid).bin(device, Footprints{in, false}, Arena(scratch), lists);
  if constexpr (std::is_same_v<Backend, Cuda>) cull_saturated_entries(device, in, lists);
}

template <class Backend>
void TileBinner<Backend>::bin_with_capacity(const RasterizeInputs& in, void* workspace, void* scratch,
                                            const TileLists& lists, const OverflowStatus& overflow) const {
  Arena arena(workspace);
  TileBinningFor<Backend>(arena, in.grid)
      .bin_with_capacity(device, Footprints{in, in.raw_colors}, in.has_depth_keys, Arena(scratch), lists,
                         overflow);
  if constexpr (std::is_same_v<Backend, Cuda>) cull_saturated_entries(device, in, lists);
}

}  // namespace rk::gaussians3d
