// The CPU's tile binning of splats, and the threads of its forward rasteriser (rasterize_fwd_cpu.h).
#include "gaussians3d/rasterize_fwd_cpu.h"

#include "core/tile_binning_cpu.h"
#include "gaussians3d/binning.h"

namespace rk::gaussians3d {

using namespace cpu;

template struct TileBinner<Cpu>;

template <>
void Rasterizer<Cpu>::forward(const RasterizeInputs& in, const TileLists& lists,
                              const RasterizeOutputs& out) const {
  for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
    constexpr int C = decltype(width)::value;
    parallel_for(device.threads, in.grid.tiles(), [&](int tile) {
#ifdef __x86_64__
      if (C == 3 && uses_avx512()) return rasterize_fwd_tile_avx512(in, channels, lists, tile, out);
#endif
      with_options<C>(in, out, [&]<class Options>(Options) {
        rasterize_fwd_tile<VFloat, C, Options>(in, channels, lists, tile, out);
      });
    });
  });
}

}  // namespace rk::gaussians3d
