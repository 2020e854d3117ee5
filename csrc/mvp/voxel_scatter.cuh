// Warp-aggregated scatter of voxel gradients: lanes that are in the same cell are summed before the atomics.
//
// Neighbouring rays sample the same cells. So the lanes stage their gradients in shared memory, grouped by
// cell. Then each subwarp of eight lanes goes through a quarter of them, with a lane for each corner, and
// adds atomically only when the cell changes.
#pragma once

#include "core/accumulate.cuh"
#include "mvp/march_bwd.h"

namespace rk::mvp::cuda {

class VoxelScatter {
 public:
  // Adds the active lanes' gradients to `grad`. Every lane of the warp calls it.
  template <int Channels, class Accumulator>
  __device__ void add(const GridSampler<Channels>& sampler, bool active, const VoxelGrad& voxel_grad,
                      const Accumulator& grad) {
    const int count = __popc(warp_ballot(active)), per_subwarp = (count + kSubwarps - 1) / kSubwarps;
    if (count == 0) return;
    stage(active ? voxel_grad.cell.voxel : kNoCell, voxel_grad, per_subwarp);

    const int subwarp = lane_id() / kCorners, corner = lane_id() % kCorners;
    const int end = vmin(count - subwarp * per_subwarp, per_subwarp) * kSubwarps;
    const size_t corner_offset = size_t(sampler.corner(corner)) * Channels;
    Float4 sum = {};
#pragma unroll 1
    for (int slot = subwarp; slot < end; slot += kSubwarps) {
      const Float4 cell = cells_[slot];
      const uint32_t voxel = float_as_uint(cell[3]);
      sum += values_[slot] * Cell{0, cell}.weight(corner);
      if (voxel & kLastOfCell || slot + kSubwarps >= end) {
        add_to_voxel<Channels>(grad, corner_offset + size_t(voxel & ~kLastOfCell) * Channels, sum);
        sum = {};
      }
    }
  }

 private:
  static constexpr int kSubwarps = kWarpSize / kCorners;
  static constexpr uint32_t kNoCell = ~0u, kLastOfCell = 1u << 31;

  __device__ void stage(uint32_t voxel, const VoxelGrad& voxel_grad, int per_subwarp) {
    const unsigned peers = __match_any_sync(kFullMask, voxel);
    const int peer_rank = __popc(peers & lanemask_lt()), size = __popc(peers);
    const int leader_size = peer_rank == 0 && voxel != kNoCell ? size : 0;
    const int rank =
        warp_shuffle(warp_inclusive_sum(leader_size) - leader_size, first_lane(peers)) + peer_rank;
    const int subwarp = (rank >= per_subwarp) + (rank >= 2 * per_subwarp) + (rank >= 3 * per_subwarp),
              slot = (rank - subwarp * per_subwarp) * kSubwarps + subwarp;
    __syncwarp();  // the last call's gradients have been read
    if (voxel != kNoCell) {
      cells_[slot] =
          with_w(voxel_grad.cell.offset, uint_as_float(peer_rank == size - 1 ? voxel | kLastOfCell : voxel));
      values_[slot] = voxel_grad.value;
    }
    __syncwarp();
  }

  template <int Channels, class Accumulator>
  __device__ static void add_to_voxel(const Accumulator& grad, size_t index, Float4 sum) {
    if constexpr (Channels == 4) {
      grad.add(index, float4{sum[0], sum[1], sum[2], sum[3]});
    } else {
      for (int k = 0; k < Channels; ++k) grad.add(index + k, sum[k]);
    }
  }

  // The subwarps' slots alternate, so that they read different banks. A cell is its offset, then its voxel.
  Float4 cells_[kWarpSize], values_[kWarpSize];
};

}  // namespace rk::mvp::cuda
