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
constexpr int kLeastDrawBlocks = sizeof(typename Pass::Entry) < 32 * sizeof(float) ? 14 : 8;

// As many as have their desks in a block's shared memory.
template <class Pass>
constexpr int kCrowdWarps =
    std::min<int>(16, (48 * 1024 - kWarp * sizeof(typename Pass::State)) / sizeof(PatchDesk<Pass, 1>));

RK_HD Tiling patches_of(const Canvas& canvas) {
  return {canvas.width, canvas.height, kPatchWidth, kPatchHeight};
}

// A patch of the batch, and this lane's pixel in it.
struct Patch {
  int picture;
  Box box;

  __device__ Patch(const Canvas& canvas, int number)
      : picture(number / patches_of(canvas).count()),
        box(patches_of(canvas).tile(number % patches_of(canvas).count())) {}

  __device__ Stamp<float> stamp(const Canvas& canvas) const {
    return Stamp<float>::at(canvas, picture, box.left + lane_index() % kPatchWidth,
                            box.top + lane_index() / kPatchWidth);
  }
  __device__ bool holds(const Stamp<float>& stamp) const {
    return stamp.left <= box.right && stamp.top <= box.bottom;
  }
};

// The patches are offered twice, and the busy ones are drawn the first time: one that began last would hold
// up the whole picture. A small item is a candidate of 18 patches, and a busy patch has 1.7 times its share.
constexpr int64_t kBusy = 30;

template <class Pass>
__global__ void __launch_bounds__(kDrawWarps* kWarp, kLeastDrawBlocks<Pass>)
    draw_patches(const __grid_constant__ Filing filing, Canvas canvas, Crowds crowds, const Pass pass) {
  __shared__ PatchDesk<Pass, kBatchWords> desks[kDrawWarps];
  const int warp = threadIdx.x / kWarp, number = blockIdx.x * kDrawWarps + warp;
  const Patch patch(canvas, number);
  if (patch.picture >= canvas.pictures) return;
  const Candidates candidates(filing.grid, filing.starts, patch.picture, patch.box);
  const int size = candidates.size(), drawn = filing.drawn();
  const bool busy = int64_t(size) * canvas.pictures * patches_of(canvas).count() > kBusy * drawn;
  if (busy != (blockIdx.y == 0) || crowds.mark(number, size, drawn)) return;
  const Stamp<float> stamp = patch.stamp(canvas);

  typename Pass::State state;
  pass.start(state, stamp);
  do {
    desks[warp].add_all(filing, candidates, patch.box, pass, state);
  } while (__any_sync(kAllLanes, patch.holds(stamp) && pass.again(state, stamp)));
  if (patch.holds(stamp)) pass.finish(state, stamp);
}

// The first warp ends each round, and the others begin the next from its state.
template <class Pass>
__global__ void __launch_bounds__(kCrowdWarps<Pass>* kWarp)
    draw_crowds(const __grid_constant__ Filing filing, Canvas canvas, Crowds crowds, const Pass pass) {
  using State = typename Pass::State;
  __shared__ PatchDesk<Pass, 1> desks[kCrowdWarps<Pass>];
  __shared__ alignas(State) char handed_bytes[kWarp * sizeof(State)];  // shared memory takes no constructor
  auto& handed = reinterpret_cast<State(&)[kWarp]>(handed_bytes);
  const int warp = threadIdx.x / kWarp;
  crowds.for_each([&](int number) {
    const Patch patch(canvas, number);
    const Candidates share = Candidates(filing.grid, filing.starts, patch.picture, patch.box).share();
    const Stamp<float> stamp = patch.stamp(canvas);
    const bool leads = warp == 0 && patch.holds(stamp);
    State state;
    pass.start(state, stamp);
    while (true) {
      desks[warp].add_all(filing, share, patch.box, pass, state);
      merge_warps(state, handed, [&](State& total, const State& part) { pass.merge(total, part); });
      const bool more = leads && pass.again(state, stamp);
      if (warp == 0) handed[lane_index()] = state;
      if (!__syncthreads_or(more)) break;
      state = handed[lane_index()];
    }
    if (leads) pass.finish(state, stamp);
  });
}

}  // namespace rk::unsorted_raster
