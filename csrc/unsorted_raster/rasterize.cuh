// The forward rasterisation kernels, which run a pass over the pixels. A warp renders a patch, or a block
// does if the patch is overloaded.
#pragma once

#include "core/overloaded_patches.cuh"
#include "unsorted_raster/op.h"
#include "unsorted_raster/patch.cuh"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

constexpr int kRasterizeWarps = 2, kBatchWords = 4;

// Resident blocks on one SM. That leaves a thread 72 registers, unless the channels would take half of them.
template <class Pass>
constexpr int kMinRasterizeBlocks = sizeof(typename Pass::Entry) < 32 * sizeof(float) ? 14 : 8;

// The warps of an overloaded patch: as many as have room in a block's shared memory.
template <class Pass>
constexpr int kOverloadedPatchWarps = std::min<int>(
    16, (48 * 1024 - kWarpSize * sizeof(typename Pass::State)) / sizeof(SharedStorage<Pass, 1>));

RK_HD Tiling patch_tiling(const ImageBatchShape& dims) {
  return {dims.width, dims.height, kPatchWidth, kPatchHeight};
}

// A patch of the batch, and this lane's pixel in it.
struct Patch {
  int image;
  PixelBox box;

  __device__ Patch(const ImageBatchShape& dims, int patch_index)
      : image(patch_index / patch_tiling(dims).count()),
        box(patch_tiling(dims).tile(patch_index % patch_tiling(dims).count())) {}

  __device__ PixelPacket<float> packet(const ImageBatchShape& dims) const {
    return PixelPacket<float>::at(dims, image, box.left + lane_id() % kPatchWidth,
                                  box.top + lane_id() / kPatchWidth);
  }
  __device__ bool contains(const PixelPacket<float>& packet) const {
    return packet.left <= box.right && packet.top <= box.bottom;
  }
};

// The launch covers the patches twice, and the busy ones are rendered the first time: one that began last
// would hold up the whole image. A small primitive is a candidate of 18 patches, so a busy patch has 1.7
// times the mean number of candidates.
constexpr int64_t kBusyThreshold = 30;

template <class Pass>
__global__ void __launch_bounds__(kRasterizeWarps* kWarpSize, kMinRasterizeBlocks<Pass>)
    rasterize_patches_kernel(const __grid_constant__ GridIndex grid_index, ImageBatchShape dims,
                             OverloadedPatches overloaded_patches, const Pass pass) {
  __shared__ SharedStorage<Pass, kBatchWords> storage[kRasterizeWarps];
  const int warp = threadIdx.x / kWarpSize, patch_index = blockIdx.x * kRasterizeWarps + warp;
  const Patch patch(dims, patch_index);
  if (patch.image >= dims.images) return;
  const GridCandidates candidates(grid_index.grid, grid_index.starts, patch.image, patch.box);
  const int size = candidates.size(), num_visible = grid_index.num_visible();
  const bool busy = int64_t(size) * dims.images * patch_tiling(dims).count() > kBusyThreshold * num_visible;
  if (busy != (blockIdx.y == 0) || overloaded_patches.mark(patch_index, size, num_visible)) return;
  const PixelPacket<float> packet = patch.packet(dims);

  typename Pass::State state;
  pass.init(state, packet);
  do {
    storage[warp].add_candidates(grid_index, candidates, patch.box, pass, state);
  } while (__any_sync(kFullMask, patch.contains(packet) && pass.end_round(state, packet)));
  if (patch.contains(packet)) pass.finish(state, packet);
}

// Renders each overloaded patch with a block. The first warp ends each round, and the others begin the next
// from its state.
template <class Pass>
__global__ void __launch_bounds__(kOverloadedPatchWarps<Pass>* kWarpSize)
    rasterize_overloaded_patches_kernel(const __grid_constant__ GridIndex grid_index, ImageBatchShape dims,
                                        OverloadedPatches overloaded_patches, const Pass pass) {
  using State = typename Pass::State;
  __shared__ SharedStorage<Pass, 1> storage[kOverloadedPatchWarps<Pass>];
  // Raw bytes, as shared memory takes no constructor.
  __shared__ alignas(State) char exchange_bytes[kWarpSize * sizeof(State)];
  auto& exchange = reinterpret_cast<State(&)[kWarpSize]>(exchange_bytes);
  const int warp = threadIdx.x / kWarpSize;
  overloaded_patches.for_each([&](int patch_index) {
    const Patch patch(dims, patch_index);
    const GridCandidates slice =
        GridCandidates(grid_index.grid, grid_index.starts, patch.image, patch.box).warp_slice();
    const PixelPacket<float> packet = patch.packet(dims);
    const bool is_leader = warp == 0 && patch.contains(packet);
    State state;
    pass.init(state, packet);
    while (true) {
      storage[warp].add_candidates(grid_index, slice, patch.box, pass, state);
      merge_warps(state, exchange, [&](State& total, const State& other) { pass.merge(total, other); });
      const bool more = is_leader && pass.end_round(state, packet);
      if (warp == 0) exchange[lane_id()] = state;
      if (!__syncthreads_or(more)) break;
      state = exchange[lane_id()];
    }
    if (is_leader) pass.finish(state, packet);
  });
}

}  // namespace rk::unsorted_raster
