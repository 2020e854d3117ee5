// The backward gather kernels, which sum a pass over each primitive's box. A thread group takes a primitive,
// and an oversized one is first split into bands of rows.
#pragma once

#include "core/thread_group.cuh"
#include "unsorted_raster/grid_index.h"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

// Enough blocks to fill a GPU a few times over. Each strides over the primitives.
constexpr int kGatherBlocks = 2048;

// The coarsest levels of the grid that a block, a warp and 8 lanes gather over: boxes up to 129, 65 and 17
// pixels.
constexpr int kLastBlockLevel = 6 - kCellShift, kLastWarpLevel = 5 - kCellShift,
              kLastSubwarpLevel = 3 - kCellShift;

// The largest primitives come first in the grid index. If more than these are oversized, they fill the GPU
// without being split.
constexpr int kMaxOversized = 256, kBands = 32, kBandBlocks = 512;

// The primitives that are too large for one block: those on the levels above kLastBlockLevel.
struct OversizedPrimitives {
  float* sums;  // (primitives, kBands, kNumSums)

  OversizedPrimitives(Arena& arena, const ImageBatchShape& dims)
      : sums(arena.allocate<float>(
            can_occur(dims) ? vmin(dims.primitives(), kMaxOversized) * kBands * kNumSums : 0)) {}

  static bool can_occur(const ImageBatchShape& dims) {
    return vmax(dims.width, dims.height) - 1 > LooseGrid::kReach << (kCellShift + kLastBlockLevel);
  }
  __device__ static int count(const GridIndex& grid_index) {
    return vmin(grid_index.starts[grid_index.grid.first_key(kLastBlockLevel)], kMaxOversized);
  }
};

// Calls visit(packet) for each pixel of the box. The group's threads stride over it in row-major order.
template <class ThreadGroup, class Visit>
__device__ void for_each_box_pixel(ThreadGroup group, const ImageBatchShape& dims, int image,
                                   const PixelBox& box, Visit visit) {
  const int width = box.width();
  const auto rows_in = [&](int pixels) { return int((pixels + .5f) / width); };  // exact for so few
  const int step_y = rows_in(group.size()), step_x = group.size() - step_y * width,
            row = rows_in(group.rank());
  const int step = step_y * dims.width + step_x, wrap = dims.width - width;
  auto packet = PixelPacket<float>::at(dims, image, box.left + group.rank() - row * width, box.top + row);
  while (packet.top <= box.bottom) {
    visit(packet);
    const bool wraps = packet.left + step_x > box.right;
    packet.left += wraps ? step_x - width : step_x, packet.top += step_y + wraps;
    packet.index += unsigned(wraps ? step + wrap : step);
  }
}

template <class ThreadGroup, class Pass>
__device__ void add_box(ThreadGroup group, const ImageBatchShape& dims, const Pass& pass, int primitive,
                        const PixelBox& box, float* sums) {
  const auto entry = pass.entry(primitive);
  for_each_box_pixel(group, dims, dims.image_index(primitive), box,
                     [&](const PixelPacket<float>& packet) { pass.add(entry, packet, sums); });
}

template <class Pass>
__global__ void __launch_bounds__(kBlockSize, 4)
    gather_bands_kernel(const __grid_constant__ GridIndex grid_index, ImageBatchShape dims,
                        OversizedPrimitives oversized, const Pass pass) {
  for (int band = blockIdx.x; band < OversizedPrimitives::count(grid_index) * kBands; band += gridDim.x) {
    PixelBox box = grid_index.boxes[band / kBands];
    const int rows = ceil_div(box.height(), kBands);
    box.top += band % kBands * rows, box.bottom = vmin(box.top + rows - 1, box.bottom);
    float sums[kNumSums] = {};
    add_box(BlockGroup{}, dims, pass, grid_index.ids[band / kBands], box, sums);
    const float total = BlockGroup::reduce_scatter(sums);
    if (threadIdx.x < kNumSums) oversized.sums[band * kNumSums + threadIdx.x] = total;
  }
}

template <class Pass>
__global__ void __launch_bounds__(kBlockSize, 4)
    gather_kernel(const __grid_constant__ GridIndex grid_index, ImageBatchShape dims,
                  OversizedPrimitives oversized, const Pass pass) {
  static_assert(kNumSums == kSubwarpSize);
  const int large_end = grid_index.starts[grid_index.grid.first_key(kLastWarpLevel)];
  const int medium_end = grid_index.starts[grid_index.grid.first_key(kLastSubwarpLevel)];
  for_each_thread_group(
      gridDim.x, large_end, medium_end, grid_index.num_visible(), [&](auto group, int sorted_index) {
        float sums[kNumSums] = {};
        const int primitive = sorted_index < 0 ? 0 : grid_index.ids[sorted_index];
        if (group.kWholeBlock && sorted_index < OversizedPrimitives::count(grid_index)) {
          for (int k = 0; k < kNumSums; ++k)
            sums[k] = group.rank() < kBands
                          ? oversized.sums[(sorted_index * kBands + group.rank()) * kNumSums + k]
                          : 0.f;
        } else if (sorted_index >= 0) {
          add_box(group, dims, pass, primitive, PixelBox(grid_index.boxes[sorted_index]), sums);
        }
        const float total = group.reduce_scatter(sums);
        if (sorted_index >= 0 && group.rank() < kNumSums) pass.store(primitive, group.rank(), total);
      });
}

}  // namespace rk::unsorted_raster
