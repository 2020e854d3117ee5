// The CPU rasteriser's tiles of up to three channels, with AVX-512.
#ifdef __x86_64__

#include "core/simd16.h"
#include "gaussians3d/rasterize_bwd_cpu.h"
#include "gaussians3d/rasterize_fwd_cpu.h"

namespace rk::gaussians3d::cpu {

__attribute__((flatten)) void rasterize_fwd_tile_avx512(const RasterizeInputs& in, ChannelRange channels,
                                                        const TileLists& lists, int tile,
                                                        const RasterizeOutputs& out) {
  with_options<3>(in, out, [&]<class Options>(Options) {
    rasterize_fwd_tile<VFloat16, 3, Options>(in, channels, lists, tile, out);
  });
}

__attribute__((flatten)) int rasterize_bwd_tile_avx512(const RasterizeInputs& in, ChannelRange channels,
                                                       const TileLists& lists, int tile,
                                                       const RasterizeGradients& grad,
                                                       EntryGradient<3>* entries) {
  return with_options<3>(grad, [&]<class Options>(Options) {
    return rasterize_bwd_tile<VFloat16, 3, Options>(in, channels, lists, tile, grad, entries);
  });
}

}  // namespace rk::gaussians3d::cpu

#endif
