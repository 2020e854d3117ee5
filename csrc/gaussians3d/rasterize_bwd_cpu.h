// The backward rasteriser of 3D Gaussians on the CPU, for one tile: a gradient for each entry of its list.
#pragma once

#include <algorithm>

#include "gaussians3d/tile_cpu.h"

namespace rk::gaussians3d::cpu {

template <int C>
struct EntryGradient {
  Splat splat;
  float absgrad[2], colors[C];
};

template <class V, int C, class Options>
EntryGradient<C> rasterize_bwd_entry(const TileSplat<V, C>& entry, unsigned patches,
                                     TileArray<V, BackwardState<V, C>>& pixels) {
  // The moments, absgrad and the values, padded to whole groups for `transpose_reduce_add`.
  constexpr int kAbsgrad = kMoments, kValues = kAbsgrad + 2, kSums = (kValues + C + kLanes) / kLanes * kLanes;
  V sums[kSums] = {};
  for_each_bit(patches, [&](int patch) {
    const V x = entry.x(patch);
    V one = {}, by_y = {};
    entry.for_each_vector(patch, [&](int vector, auto y, const Sample<V>& sample) {
      BackwardState<V, C>& state = pixels[patch][vector];
      const PixelGrad<V> grad = state.template backward_step<Options::kWithDepth>(entry.staged, sample);
      one += grad.h, by_y += grad.h * y, sums[kYY] += grad.h * y * y;
      for (int k = 0; k < C + Options::kWithDepth; ++k)
        sums[kValues + k] += grad.weight * state.grad_output[k];
      if constexpr (Options::kWithAbsgrad)
        entry.staged.local_conic.add_absgrad(x, y, grad.h, sums + kAbsgrad);
    });
    sums[kOne] += one, sums[kX] += one * x, sums[kXX] += one * x * x, sums[kY] += by_y, sums[kXY] += by_y * x;
  });
  float totals[kSums];
  for (int first = 0; first < kSums; first += kLanes) {
    VFloat folded[kLanes];
#pragma GCC unroll 8
    for (int k = 0; k < kLanes; ++k) folded[k] = fold_to_8(sums[first + k]);
    store(totals + first, transpose_reduce_add(folded));
  }
  EntryGradient<C> grad = {
      local_conic_vjp(entry.staged.local_conic, entry.dx, entry.dy, totals, totals[kValues + C])};
  std::copy_n(totals + kAbsgrad, 2, grad.absgrad), std::copy_n(totals + kValues, C, grad.colors);
  return grad;
}

// Writes the gradients of the entries up to the last that any pixel composited, and returns their number.
template <class V, int C, class Options>
int rasterize_bwd_tile(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists, int tile,
                       const RasterizeGradients& grad, EntryGradient<C>* entries) {
  const TileGrid::Corner corner = in.grid.corner(tile);
  const int begin = lists.starts[tile], color_offset = in.color_offset(corner.image);
  if (begin == lists.starts[tile + 1]) return 0;
  TileArray<V, BackwardState<V, C>> pixels;
  for (auto& patch : pixels) std::ranges::fill(patch, BackwardState<V, C>::outside());
  VInt ends = begin + VInt{};  // of each patch
  for_each_pixel<V>(in.grid, corner, [&](int patch, int vector, int lane, size_t pixel) {
    const BackwardState<float, C> initial = init_backward_state<C>(in, channels, corner.image, pixel, grad);
    BackwardState<V, C>& state = pixels[patch][vector];
    state.transmittance[lane] = initial.transmittance, state.stop_index[lane] = initial.stop_index;
    state.behind[lane] = initial.behind;
    for (int k = 0; k <= C; ++k) state.grad_output[k][lane] = initial.grad_output[k];
    ends[patch] = vmax(ends[patch], decode_list_index(initial.stop_index));
  });

  int end = begin;
  for (int patch = 0; patch < kPatchesPerTile; ++patch) end = vmax(end, ends[patch]);
  for (int list_index = end - 1; list_index >= begin; --list_index) {
    prefetch(in, color_offset, lists.isects.ids[vmax(list_index - kPrefetch, begin)]);
    EntryGradient<C>& result = entries[list_index - begin];
    if (const unsigned patches = lists.isects.keys[list_index] & movemask(list_index < ends)) {
      const TileSplat<V, C> entry(in, channels, corner, color_offset, lists.isects.ids[list_index],
                                  list_index);
      result = rasterize_bwd_entry<V, C, Options>(entry, patches, pixels);
    } else {
      result = {};
    }
  }
  return end - begin;
}

// The same for up to three channels; see rasterize_avx512.cpp.
int rasterize_bwd_tile_avx512(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists,
                              int tile, const RasterizeGradients& grad, EntryGradient<3>* entries);

}  // namespace rk::gaussians3d::cpu
