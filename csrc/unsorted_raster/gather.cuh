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
constexpr int kMaxGiants = 256, kBands = 32, kBandBlocks = 512;

struct Giants {
  float* sums;  // of each band of each

  Giants(Arena& arena, const ImageBatchShape& dims)
      : sums(arena.allocate<float>(fit_in(dims) ? vmin(dims.primitives(), kMaxGiants) * kBands * kSums : 0)) {
  }

  static bool fit_in(const ImageBatchShape& dims) {
    return vmax(dims.width, dims.height) - 1 > LooseGrid::kReach << (kCellShift + kLastBlockLevel);
  }
  __device__ static int count(const Filing& filing) {
    return vmin(filing.starts[filing.grid.first_key(kLastBlockLevel)], kMaxGiants);
  }
};

// The team's threads take the box's pixels in turn, as if its rows were one.
template <class ThreadGroup, class Visit>
__device__ void for_each_pixel(ThreadGroup group, const ImageBatchShape& dims, int image, const PixelBox& box,
                               Visit visit) {
  const int width = box.width();
  const auto rows_in = [&](int pixels) { return int((pixels + .5f) / width); };  // exact for so few
  const int down = rows_in(group.size()), across = group.size() - down * width, row = rows_in(group.rank());
  const int step = down * dims.width + across, wrap = dims.width - width;
  auto stamp = Stamp<float>::at(dims, image, box.left + group.rank() - row * width, box.top + row);
  while (stamp.top <= box.bottom) {
    visit(stamp);
    const bool wraps = stamp.left + across > box.right;
    stamp.left += wraps ? across - width : across, stamp.top += down + wraps;
    stamp.index += unsigned(wraps ? step + wrap : step);
  }
}

template <class ThreadGroup, class Pass>
__device__ void add_box(ThreadGroup group, const ImageBatchShape& dims, const Pass& pass, int item,
                        const PixelBox& box, float* sums) {
  const auto entry = pass.entry(item);
  for_each_pixel(group, dims, dims.image_index(item), box,
                 [&](const Stamp<float>& stamp) { pass.add(entry, stamp, sums); });
}

template <class Pass>
__global__ void __launch_bounds__(kBlockSize, 4)
    gather_bands(const __grid_constant__ Filing filing, ImageBatchShape dims, Giants giants,
                 const Pass pass) {
  for (int band = blockIdx.x; band < Giants::count(filing) * kBands; band += gridDim.x) {
    PixelBox box = filing.boxes[band / kBands];
    const int rows = ceil_div(box.height(), kBands);
    box.top += band % kBands * rows, box.bottom = vmin(box.top + rows - 1, box.bottom);
    float sums[kSums] = {};
    add_box(BlockGroup{}, dims, pass, filing.order[band / kBands], box, sums);
    const float total = BlockGroup::reduce_scatter(sums);
    if (threadIdx.x < kSums) giants.sums[band * kSums + threadIdx.x] = total;
  }
}

template <class Pass>
__global__ void __launch_bounds__(kBlockSize, 4)
    gather_items(const __grid_constant__ Filing filing, ImageBatchShape dims, Giants giants,
                 const Pass pass) {
  static_assert(kSums == kSubwarpSize);
  const int large_end = filing.starts[filing.grid.first_key(kLastWarpLevel)];
  const int middle_end = filing.starts[filing.grid.first_key(kLastSmallLevel)];
  for_each_thread_group(gridDim.x, large_end, middle_end, filing.drawn(), [&](auto group, int place) {
    float sums[kSums] = {};
    const int item = place < 0 ? 0 : filing.order[place];
    if (group.kWholeBlock && place < Giants::count(filing)) {
      for (int k = 0; k < kSums; ++k)
        sums[k] = group.rank() < kBands ? giants.sums[(place * kBands + group.rank()) * kSums + k] : 0.f;
    } else if (place >= 0) {
      add_box(group, dims, pass, item, PixelBox(filing.boxes[place]), sums);
    }
    const float total = group.reduce_scatter(sums);
    if (place >= 0 && group.rank() < kSums) pass.store(item, group.rank(), total);
  });
}

}  // namespace rk::unsorted_raster
