// The kernels that sum a pass over each item's box. A team takes an item, and a giant is first cut into
// bands.
#pragma once

#include "core/thread_group.cuh"
#include "unsorted_raster/grid_index.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

// Enough to fill a GPU a few times over. Each strides over the items.
constexpr int kGatherBlocks = 2048;

// The coarsest levels of the grid that a block, a warp and 8 lanes gather over: boxes up to 129, 65 and 17
// pixels.
constexpr int kLastBlockLevel = 6 - kCellShift, kLastWarpLevel = 5 - kCellShift,
              kLastSmallLevel = 3 - kCellShift;

// The largest items come first in the filing. If more than these are giants, they fill the GPU uncut.
constexpr int kMostGiants = 256, kBands = 32, kBandBlocks = 512;

struct Giants {
  float* sums;  // of each band of each

  Giants(Arena& arena, const Canvas& canvas)
      : sums(arena.take<float>(fit_in(canvas) ? lesser(canvas.items(), kMostGiants) * kBands * kSums : 0)) {}

  static bool fit_in(const Canvas& canvas) {
    return greater(canvas.width, canvas.height) - 1 > Grid::kReach << (kCellShift + kLastBlockLevel);
  }
  __device__ static int count(const Filing& filing) {
    return lesser(filing.starts[filing.grid.first_key(kLastBlockLevel)], kMostGiants);
  }
};

// The team's threads take the box's pixels in turn, as if its rows were one.
template <class Team, class Visit>
__device__ void for_each_pixel(Team team, const Canvas& canvas, int picture, const Box& box, Visit visit) {
  const int width = box.width();
  const auto rows_in = [&](int pixels) { return int((pixels + .5f) / width); };  // exact for so few
  const int down = rows_in(team.size()), across = team.size() - down * width, row = rows_in(team.rank());
  const int step = down * canvas.width + across, wrap = canvas.width - width;
  auto stamp = Stamp<float>::at(canvas, picture, box.left + team.rank() - row * width, box.top + row);
  while (stamp.top <= box.bottom) {
    visit(stamp);
    const bool wraps = stamp.left + across > box.right;
    stamp.left += wraps ? across - width : across, stamp.top += down + wraps;
    stamp.index += unsigned(wraps ? step + wrap : step);
  }
}

template <class Team, class Pass>
__device__ void add_box(Team team, const Canvas& canvas, const Pass& pass, int item, const Box& box,
                        float* sums) {
  const auto entry = pass.entry(item);
  for_each_pixel(team, canvas, canvas.picture_of(item), box,
                 [&](const Stamp<float>& stamp) { pass.add(entry, stamp, sums); });
}

template <class Pass>
__global__ void __launch_bounds__(kBlock, 4)
    gather_bands(const __grid_constant__ Filing filing, Canvas canvas, Giants giants, const Pass pass) {
  for (int band = blockIdx.x; band < Giants::count(filing) * kBands; band += gridDim.x) {
    Box box = filing.boxes[band / kBands];
    const int rows = ceil_div(box.height(), kBands);
    box.top += band % kBands * rows, box.bottom = lesser(box.top + rows - 1, box.bottom);
    float sums[kSums] = {};
    add_box(BlockTeam{}, canvas, pass, filing.order[band / kBands], box, sums);
    const float total = BlockTeam::total(sums);
    if (threadIdx.x < kSums) giants.sums[band * kSums + threadIdx.x] = total;
  }
}

template <class Pass>
__global__ void __launch_bounds__(kBlock, 4)
    gather_items(const __grid_constant__ Filing filing, Canvas canvas, Giants giants, const Pass pass) {
  static_assert(kSums == kOctet);
  const int large_end = filing.starts[filing.grid.first_key(kLastWarpLevel)];
  const int middle_end = filing.starts[filing.grid.first_key(kLastSmallLevel)];
  for_each_team(gridDim.x, large_end, middle_end, filing.drawn(), [&](auto team, int place) {
    float sums[kSums] = {};
    const int item = place < 0 ? 0 : filing.order[place];
    if (team.kWholeBlock && place < Giants::count(filing)) {
      for (int k = 0; k < kSums; ++k)
        sums[k] = team.rank() < kBands ? giants.sums[(place * kBands + team.rank()) * kSums + k] : 0.f;
    } else if (place >= 0) {
      add_box(team, canvas, pass, item, Box(filing.boxes[place]), sums);
    }
    const float total = team.total(sums);
    if (place >= 0 && team.rank() < kSums) pass.store(item, team.rank(), total);
  });
}

}  // namespace rk::unsorted_raster
