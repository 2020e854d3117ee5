// A warp's deposits in a grid's gradient, summed first wherever they are in the same cell.
//
// Neighbouring rays sample the same cells. So the lanes lay out their deposits in shared memory, grouped by
// cell. Then each eight lanes go through a quarter of them, with a lane for each corner, and add atomically
// only when the cell changes.
#pragma once

#include "core/accumulate.cuh"
#include "mvp/march_bwd.h"

namespace rk::mvp::cuda {

class Merger {
 public:
  // Every lane of the warp calls it.
  template <int Channels, class Sum>
  __device__ void spread(const Lattice<Channels>& lattice, bool present, const Deposit& deposit,
                         const Sum& grad) {
    const int count = __popc(warp_ballot(present)), each = (count + kTeams - 1) / kTeams;
    if (count == 0) return;
    lay_out(present ? deposit.cell.voxel : kNoCell, deposit, each);

    const int team = lane_id() / kCorners, corner = lane_id() % kCorners;
    const int end = vmin(count - team * each, each) * kTeams;
    const size_t own = size_t(lattice.corner(corner)) * Channels;
    Float4 sum = {};
#pragma unroll 1
    for (int place = team; place < end; place += kTeams) {
      const Float4 cell = cells_[place];
      const uint32_t voxel = float_as_uint(cell[3]);
      sum += values_[place] * Cell{0, cell}.weight(corner);
      if (voxel & kLastOfCell || place + kTeams >= end) {
        add<Channels>(grad, own + size_t(voxel & ~kLastOfCell) * Channels, sum);
        sum = {};
      }
    }
  }

 private:
  static constexpr int kTeams = kWarpSize / kCorners;
  static constexpr uint32_t kNoCell = ~0u, kLastOfCell = 1u << 31;

  __device__ void lay_out(uint32_t voxel, const Deposit& deposit, int each) {
    const unsigned group = __match_any_sync(kFullMask, voxel);
    const int within = __popc(group & lanemask_lt()), size = __popc(group);
    const int led = within == 0 && voxel != kNoCell ? size : 0;
    const int rank = warp_shuffle(warp_inclusive_sum(led) - led, first_lane(group)) + within;
    const int team = (rank >= each) + (rank >= 2 * each) + (rank >= 3 * each),
              place = (rank - team * each) * kTeams + team;
    __syncwarp();  // the last call's deposits have been read
    if (voxel != kNoCell) {
      cells_[place] =
          with_w(deposit.cell.offset, uint_as_float(within == size - 1 ? voxel | kLastOfCell : voxel));
      values_[place] = deposit.value;
    }
    __syncwarp();
  }

  template <int Channels, class Sum>
  __device__ static void add(const Sum& grad, size_t at, Float4 sum) {
    if constexpr (Channels == 4) {
      grad.add(at, float4{sum[0], sum[1], sum[2], sum[3]});
    } else {
      for (int k = 0; k < Channels; ++k) grad.add(at + k, sum[k]);
    }
  }

  // The teams' deposits alternate, so that they read different banks. A cell is its offset, and then its
  // voxel.
  Float4 cells_[kWarpSize], values_[kWarpSize];
};

}  // namespace rk::mvp::cuda
