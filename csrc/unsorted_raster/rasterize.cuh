// The kernels that run a pass over the pixels. A warp draws a patch, or a block does if it holds a crowd.
#pragma once

#include "core/overloaded_patches.cuh"
#include "unsorted_raster/op.h"
#include "unsorted_raster/patch.cuh"
#include "unsorted_raster/pixel_packet.h"

namespace rk::unsorted_raster {

constexpr int kDrawWarps = 2, kBatchWords = 4;

// On one multiprocessor. That leaves a thread 72 registers, unless the channels would take half of them.
template <class Pass>
constexpr int kMinDrawBlocks = sizeof(typename Pass::Entry) < 32 * sizeof(float) ? 14 : 8;

// As many as have their desks in a block's shared memory.
template <class Pass>
constexpr int kOverloadedPatchWarps =
    std::min<int>(16, (48 * 1024 - kWarpSize * sizeof(typename Pass::State)) / sizeof(PatchDesk<Pass, 1>));

RK_HD Tiling patches_of(const ImageBatchShape& dims) {
  return {dims.width, dims.height, kPatchWidth, kPatchHeight};
}

// A patch of the batch, and this lane's pixel in it.
struct Patch {
  int image;
  PixelBox box;

  __device__ Patch(const ImageBatchShape& dims, int number)
      : image(number / patches_of(dims).count()),
        box(patches_of(dims).tile(number % patches_of(dims).count())) {}

  __device__ Stamp<float> stamp(const ImageBatchShape& dims) const {
    return Stamp<float>::at(dims, image, box.left + lane_id() % kPatchWidth,
                            box.top + lane_id() / kPatchWidth);
  }
  __device__ bool holds(const Stamp<float>& stamp) const {
    return stamp.left <= box.right && stamp.top <= box.bottom;
  }
};

// The patches are offered twice, and the busy ones are drawn the first time: one that began last would hold
// up the whole image. A small item is a candidate of 18 patches, and a busy patch has 1.7 times its share.
constexpr int64_t kBusy = 30;

template <class Pass>
__global__ void __launch_bounds__(kDrawWarps* kWarpSize, kMinDrawBlocks<Pass>)
    draw_patches(const __grid_constant__ Filing filing, ImageBatchShape dims,
                 OverloadedPatches overloaded_patches, const Pass pass) {
  __shared__ PatchDesk<Pass, kBatchWords> desks[kDrawWarps];
  const int warp = threadIdx.x / kWarpSize, number = blockIdx.x * kDrawWarps + warp;
  const Patch patch(dims, number);
  if (patch.image >= dims.images) return;
  const GridCandidates candidates(filing.grid, filing.starts, patch.image, patch.box);
  const int size = candidates.size(), drawn = filing.drawn();
  const bool busy = int64_t(size) * dims.images * patches_of(dims).count() > kBusy * drawn;
  if (busy != (blockIdx.y == 0) || overloaded_patches.mark(number, size, drawn)) return;
  const Stamp<float> stamp = patch.stamp(dims);

  typename Pass::State state;
  pass.start(state, stamp);
  do {
    desks[warp].add_all(filing, candidates, patch.box, pass, state);
  } while (__any_sync(kFullMask, patch.holds(stamp) && pass.again(state, stamp)));
  if (patch.holds(stamp)) pass.finish(state, stamp);
}

// The first warp ends each round, and the others begin the next from its state.
template <class Pass>
__global__ void __launch_bounds__(kOverloadedPatchWarps<Pass>* kWarpSize)
    render_overloaded_patches(const __grid_constant__ Filing filing, ImageBatchShape dims,
                              OverloadedPatches overloaded_patches, const Pass pass) {
  using State = typename Pass::State;
  __shared__ PatchDesk<Pass, 1> desks[kOverloadedPatchWarps<Pass>];
  __shared__ alignas(
      State) char handed_bytes[kWarpSize * sizeof(State)];  // shared memory takes no constructor
  auto& handed = reinterpret_cast<State(&)[kWarpSize]>(handed_bytes);
  const int warp = threadIdx.x / kWarpSize;
  overloaded_patches.for_each([&](int number) {
    const Patch patch(dims, number);
    const GridCandidates share =
        GridCandidates(filing.grid, filing.starts, patch.image, patch.box).warp_slice();
    const Stamp<float> stamp = patch.stamp(dims);
    const bool leads = warp == 0 && patch.holds(stamp);
    State state;
    pass.start(state, stamp);
    while (true) {
      desks[warp].add_all(filing, share, patch.box, pass, state);
      merge_warps(state, handed, [&](State& total, const State& part) { pass.merge(total, part); });
      const bool more = leads && pass.again(state, stamp);
      if (warp == 0) handed[lane_id()] = state;
      if (!__syncthreads_or(more)) break;
      state = handed[lane_id()];
    }
    if (leads) pass.finish(state, stamp);
  });
}

}  // namespace rk::unsorted_raster
