// The members of `Lister`, for a file that has its device's binning.
#pragma once

#include "gaussians3d/rasterize_math.h"

namespace rk::gaussians3d {

// The GPU's last step of making the lists.
void thin_crowds(const Device& device, const BlendInputs& in, const TileLists& lists);

template <class On>
size_t Lister<On>::survey_bytes(const BlendInputs& in) const {
  return bytes_of<BinningOn<On>>(in.grid);
}

template <class On>
int64_t Lister<On>::survey(const BlendInputs& in, void* workspace) const {
  Arena arena(workspace);
  return BinningOn<On>(arena, in.grid).survey(device, Footprints{in, in.raw_colors});
}

template <class On>
size_t Lister<On>::scratch_bytes(const BlendInputs& in, int pairs) const {
  return bytes_of<typename BinningOn<On>::ByTile>(in.grid, pairs);
}

template <class On>
void Lister<On>::list(const BlendInputs& in, void* workspace, void* scratch, const TileLists& lists) const {
  Arena arena(workspace);
  BinningOn<On>(arena, in.grid).list(device, Footprints{in, false}, Arena(scratch), lists);
  if constexpr (std::is_same_v<On, Cuda>) thin_crowds(device, in, lists);
}

template <class On>
void Lister<On>::list_within(const BlendInputs& in, void* workspace, void* scratch, const TileLists& lists,
                             const Demand& demand) const {
  Arena arena(workspace);
  BinningOn<On>(arena, in.grid)
      .list_within(device, Footprints{in, in.raw_colors}, Arena(scratch), lists, demand);
  if constexpr (std::is_same_v<On, Cuda>) thin_crowds(device, in, lists);
}

}  // namespace rk::gaussians3d
