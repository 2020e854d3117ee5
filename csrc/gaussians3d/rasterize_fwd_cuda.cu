// The forward rasteriser of 3D Gaussians on CUDA (gsplat: rasterize_to_pixels). A warp composites a patch,
// front to back, 32 staged splats at a time, until all its pixels have stopped.
#include "core/tile_binning.cuh"
#include "gaussians3d/binning.h"
#include "gaussians3d/patch.cuh"

namespace rk::gaussians3d {

using namespace cuda;

namespace {

constexpr int kForwardWarps = 4;

// Splats between two checks of whether all the pixels have stopped.
template <int C>
constexpr int kStopCheckInterval = C < kMaxPassChannels ? 8 : 2;

template <int C, bool HasDepthLimits>
__global__ void __launch_bounds__(kForwardWarps* kWarpSize)
    rasterize_fwd_kernel(RasterizeInputs in, ChannelRange channels, TileLists lists, RasterizeOutputs out) {
  __shared__ PatchIterator<1>::Queue queues[kForwardWarps];
  __shared__ StagedSplat<C> storage[kForwardWarps][kWarpSize];
  StagedSplat<C>* staged_splats = storage[threadIdx.x / kWarpSize];
  const Patch patch(in.grid);
  const int end = lists.ends[patch.tile], color_offset = in.color_offset(patch.corner.image);
  PatchIterator<1> iterator(lists, lists.starts[patch.tile], end, patch.index_in_tile,
                            queues[threadIdx.x / kWarpSize]);

  using Pixel = ForwardState<float, C>;
  Pixel pixels[kPixelsPerLane] = {Pixel::initial(patch.inside(in.grid, 0)),
                                  Pixel::initial(patch.inside(in.grid, 1))};
  const float x[kPixelsPerLane] = {Patch::x(0), Patch::x(1)}, y = Patch::y();
  float depth_limits[kPixelsPerLane] = {};
  for (int p = 0; HasDepthLimits && p < kPixelsPerLane; ++p) {
    if (patch.inside(in.grid, p)) depth_limits[p] = in.depth_limits[patch.pixel_index(in.grid, p)];
  }
  for (bool stopped = false; !stopped;) {
    ListEntry entry;
    const int count = iterator.next(entry);
    if (count == 0) break;
    patch.stage(in, channels, color_offset, entry, staged_splats);
    for (int first = 0; first < count && !stopped; first += kStopCheckInterval<C>) {
#pragma unroll
      for (int k = 0; k < kStopCheckInterval<C>; ++k) {
        const StagedSplat<C> staged = staged_splats[first + k];
        for (int p = 0; p < kPixelsPerLane; ++p) {
          if (HasDepthLimits) pixels[p].stop_at_depth(staged, depth_limits[p]);
          pixels[p].composite(staged, staged.local_conic.at(x[p], y));
        }
      }
      stopped = __all_sync(kFullMask, pixels[0].stopped() && pixels[1].stopped());
    }
  }
#pragma unroll
  for (int p = 0; p < kPixelsPerLane; ++p) {
    if (!patch.inside(in.grid, p)) continue;
    pixels[p].write(in, channels, patch.corner.image, patch.pixel_index(in.grid, p), end, out,
                    [](float v) { return v; });
  }
}

}  // namespace

template struct TileBinner<Cuda>;

template <>
void Rasterizer<Cuda>::forward(const RasterizeInputs& in, const TileLists& lists,
                               const RasterizeOutputs& out) const {
  const Stream stream(device);
  for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
    const auto kernel =
        in.depth_limits ? rasterize_fwd_kernel<width(), true> : rasterize_fwd_kernel<width(), false>;
    launch_patches(stream, kernel, kForwardWarps, in.grid, in, channels, lists, out);
  });
}

}  // namespace rk::gaussians3d
