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
    const int count = __popc(lanes_where(present)), each = (count + kTeams - 1) / kTeams;
    if (count == 0) return;
    lay_out(present ? deposit.cell.voxel : kNoCell, deposit, each);

    const int team = lane_index() / kCorners, corner = lane_index() % kCorners;
    const int end = lesser(count - team * each, each) * kTeams;
    const size_t own = size_t(lattice.corner(corner)) * Channels;
    Quad sum = {};
#pragma unroll 1
    for (int place = team; place < end; place += kTeams) {
      const Quad cell = cells_[place];
      const uint32_t voxel = bits_of(cell[3]);
      sum += values_[place] * Cell{0, cell}.weight(corner);
      if (voxel & kLastOfCell || place + kTeams >= end) {
        add<Channels>(grad, own + size_t(voxel & ~kLastOfCell) * Channels, sum);
        sum = {};
      }
    }
  }

 private:
  static constexpr int kTeams = kWarp / kCorners;
  static constexpr uint32_t kNoCell = ~0u, kLastOfCell = 1u << 31;

  __device__ void lay_out(uint32_t voxel, const Deposit& deposit, int each) {
    const unsigned group = __match_any_sync(kAllLanes, voxel);
    const int within = __popc(group & lanes_below()), size = __popc(group);
    const int led = within == 0 && voxel != kNoCell ? size : 0;
    const int rank = from_lane(warp_running_total(led) - led, first_lane(group)) + within;
    const int team = (rank >= each) + (rank >= 2 * each) + (rank >= 3 * each),
              place = (rank - team * each) * kTeams + team;
    __syncwarp();  // the last call's deposits have been read
    if (voxel != kNoCell) {
      cells_[place] =
          with_last(deposit.cell.offset, float_of(within == size - 1 ? voxel | kLastOfCell : voxel));
      values_[place] = deposit.value;
    }
    __syncwarp();
  }

  template <int Channels, class Sum>
  __device__ static void add(const Sum& grad, size_t at, Quad sum) {
    if constexpr (Channels == 4) {
      grad.add(at, float4{sum[0], sum[1], sum[2], sum[3]});
    } else {
      for (int k = 0; k < Channels; ++k) grad.add(at + k, sum[k]);
    }
  }

  // The teams' deposits alternate, so that they read different banks. A cell is its offset, and then its
  // voxel.
  Quad cells_[kWarp], values_[kWarp];
};

}  // namespace rk::mvp::cuda
