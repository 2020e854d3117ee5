#include "core/tile_binning.cuh"
#include "gaussians3d/binning.h"
#include "gaussians3d/patch.cuh"

namespace rk::gaussians3d {

using namespace cuda;

namespace {

constexpr int kForwardWarps = 4;

// Layers between two checks of whether all the pixels have stopped.
template <int C>
constexpr int kStride = C < kMaxPassChannels ? 8 : 2;

template <int C, bool Limited>
__global__ void __launch_bounds__(kForwardWarps* kWarpSize)
    rasterize_fwd_kernel(RasterizeInputs in, ChannelRange channels, TileLists lists, RasterizeOutputs out) {
  __shared__ PatchIterator<1>::Queue queues[kForwardWarps];
  __shared__ Layer<C> staged[kForwardWarps][kWarpSize];
  Layer<C>* layers = staged[threadIdx.x / kWarpSize];
  const Patch patch(in.grid);
  const int end = lists.ends[patch.tile], color_shift = in.color_shift(patch.corner.image);
  PatchIterator<1> walk(lists, lists.starts[patch.tile], end, patch.number, queues[threadIdx.x / kWarpSize]);

  using Pixel = Blending<float, C>;
  Pixel pixels[kPixelsPerLane] = {Pixel::start(patch.inside(in.grid, 0)),
                                  Pixel::start(patch.inside(in.grid, 1))};
  const float x[kPixelsPerLane] = {Patch::x(0), Patch::x(1)}, y = Patch::y();
  float limits[kPixelsPerLane] = {};
  for (int p = 0; Limited && p < kPixelsPerLane; ++p) {
    if (patch.inside(in.grid, p)) limits[p] = in.limits[patch.index(in.grid, p)];
  }
  for (bool stopped = false; !stopped;) {
    ListEntry entry;
    const int count = walk.next(entry);
    if (count == 0) break;
    patch.stage(in, channels, color_shift, entry, layers);
    for (int first = 0; first < count && !stopped; first += kStride<C>) {
#pragma unroll
      for (int k = 0; k < kStride<C>; ++k) {
        const Layer<C> layer = layers[first + k];
        for (int p = 0; p < kPixelsPerLane; ++p) {
          if (Limited) pixels[p].stop_at(layer, limits[p]);
          pixels[p].add(layer, layer.local_conic.at(x[p], y));
        }
      }
      stopped = __all_sync(kFullMask, pixels[0].stopped() && pixels[1].stopped());
    }
  }
#pragma unroll
  for (int p = 0; p < kPixelsPerLane; ++p) {
    if (!patch.inside(in.grid, p)) continue;
    pixels[p].write(in, channels, patch.corner.image, patch.index(in.grid, p), end, out,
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
        in.limits ? rasterize_fwd_kernel<width(), true> : rasterize_fwd_kernel<width(), false>;
    launch_patches(stream, kernel, kForwardWarps, in.grid, in, channels, lists, out);
  });
}

}  // namespace rk::gaussians3d
