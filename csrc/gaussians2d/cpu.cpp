// The rasteriser of 2D Gaussians on the CPU. Forward, a thread owns a tile and adds its Gaussians in their
// sorted order. Backward, a thread owns a Gaussian. Neither result depends on the number of threads.
#include "core/counting_sort_cpu.h"
#include "core/threads.h"
#include "gaussians2d/op.h"
#include "gaussians2d/traversal.h"

namespace rk::gaussians2d {

using namespace cpu;

namespace {

constexpr int kPrepareGrain = 4096;

// Prefetches one Gaussian's parameters, or their gradients.
void prefetch(const Inputs& in, int64_t n, const float* means, const float* shapes, const float* colors) {
  __builtin_prefetch(means + 2 * n), __builtin_prefetch(shapes + 3 * n);
  __builtin_prefetch(colors + n * in.channels);
}

// The Gaussians, binned into a loose grid.
struct GridIndex {
  LooseGrid grid;
  CpuCountingSort counting_sort;
  int* keys;
  Footprint* footprints;  // in sorted order

  GridIndex(Arena& arena, const Inputs& in)
      : grid(in.width, in.height, in.images, kCellShift),
        counting_sort(arena, grid.keys()),
        keys(arena.allocate<int>(in.primitives())),
        footprints(arena.allocate<Footprint>(in.primitives())) {}

  void build(int threads, const Inputs& in, int* order) {
    parallel_ranges(threads, in.primitives(), kPrepareGrain, [&](int begin, int end) {
      for (int n = begin; n < end; ++n) keys[n] = grid.key(n / in.count, in.visible_footprint(n).box);
    });
    counting_sort.sort(keys, in.primitives(), order);
    parallel_ranges(threads, in.primitives(), kPrepareGrain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) {
        const int64_t ahead = order[vmin(k + 2 * kPrefetch, end - 1)];
        __builtin_prefetch(in.means + 2 * ahead), __builtin_prefetch(in.shapes + 3 * ahead);
        footprints[k] = in.footprint(order[k]);
      }
    });
  }
};

template <int C>
void rasterize_fwd_tile(const Inputs& in, const GridIndex& index, const int* order, int image, PixelBox tile,
                        int first_channel, float* out) {
  TileBuffer<C> buffer;
  const Planes<C> planes = buffer.planes().from(-tile.left, -tile.top);
  for_each_near(index.grid, index.counting_sort.starts, image, tile, [&](int k) {
    __builtin_prefetch(in.color(order[vmin(k + kPrefetch, in.primitives() - 1)]) + first_channel);
    const auto& [box, ellipse] = index.footprints[k];
    const PixelBox clipped = box.clipped_to(tile);
    if (clipped.empty()) return;
    splat<C>(ellipse, in.color(order[k]) + first_channel, in.cutoff, clipped.translated(-box.left, -box.top),
             planes.from(box.left, box.top));
  });
  for (int y = tile.top; y <= tile.bottom; ++y) {
    float* row = out + (image * in.pixels() + int64_t(y) * in.width) * in.channels + first_channel;
    for (int x = tile.left; x <= tile.right; ++x) {
      for (int k = 0; k < C; ++k) row[int64_t(x) * in.channels + k] = *planes.at(x, y, k);
    }
  }
}

template <int C>
void deinterleave_row(const Inputs& in, const float* pixels, Planes<C> row) {
  for (int x = 0; x < in.width; ++x) {
    for (int k = 0; k < C; ++k) *row.at(x, 0, k) = pixels[int64_t(x) * in.channels + k];
  }
  for (int k = 0; k < C; ++k) std::fill(row.at(in.width, 0, k), row.at(0, 0, k + 1), 0.f);
}

template <int C>
void rasterize_bwd_gaussian(const Inputs& in, int n, Planes<C> gradients, int first_channel,
                            const Gradients& out) {
  const auto [box, ellipse] = in.visible_footprint(n);
  float sums[kSums<C>] = {};
  if (!box.empty()) {
    const PixelBox local = box.translated(-box.left, -box.top);
    const Planes<C> planes = gradients.from(box.left, n / in.count * in.height + box.top);
    gather<C, true>(ellipse, in.color(n) + first_channel, in.cutoff, local, planes, sums);
    if (!all_finite<C>(sums)) {
      std::fill_n(sums, kSums<C>, 0.f);
      gather<C, true, true>(ellipse, in.color(n) + first_channel, in.cutoff, local, planes, sums);
    }
  }
  in.store_gradient<C>(n, !box.empty(), sums, first_channel, out);
}

}  // namespace

template <>
size_t Kernels<Cpu>::forward_bytes(const Inputs& in) const {
  return arena_bytes<GridIndex>(in);
}

template <>
void Kernels<Cpu>::forward(const Inputs& in, void* scratch, float* image, int* order) const {
  Arena arena(scratch);
  GridIndex index(arena, in);
  index.build(device.threads, in, order);
  std::fill_n(order + in.primitives(), kOrderExtras, 0);
  const Tiling tiles = {in.width, in.height, kTileWidth, kTileHeight};
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    parallel_for(device.threads, in.images * tiles.count(), [&](int task) {
      const PixelBox tile = tiles.tile(task % tiles.count());
      rasterize_fwd_tile<channels.value>(in, index, order, task / tiles.count(), tile, first, image);
    });
  });
}

template <>
size_t Kernels<Cpu>::backward_bytes(const Inputs& in) const {
  const size_t rows = size_t(in.images) * in.height * vmin(in.channels, kChannelGroup);
  return rows * Planes<1>::stride_for(in.width) * sizeof(float);
}

template <>
void Kernels<Cpu>::backward(const Inputs& in, void* scratch, const float* grad_image, const int* order,
                            const Gradients& out) const {
  constexpr int kRowGrain = 16, kMinTasks = 256, kMaxGrain = 256;
  const int grain = clamp(in.primitives() / kMinTasks, 1, kMaxGrain);
  for_each_channel_group(in.channels, [&](auto channels, int first) {
    constexpr int C = channels.value;
    const Planes<C> planes = {static_cast<float*>(scratch), Planes<C>::stride_for(in.width)};
    parallel_ranges(device.threads, in.images * in.height, kRowGrain, [&](int begin, int end) {
      for (int y = begin; y < end; ++y) {
        deinterleave_row(in, grad_image + int64_t(y) * in.width * in.channels + first, planes.from(0, y));
      }
    });
    parallel_ranges(device.threads, in.primitives(), grain, [&](int begin, int end) {
      for (int k = begin; k < end; ++k) {
        const int ahead = order[vmin(k + kPrefetch, end - 1)];
        prefetch(in, ahead, in.means, in.shapes, in.colors + first);
        prefetch(in, ahead, out.means, out.shapes, out.colors + first);
        rasterize_bwd_gaussian(in, order[k], planes, first, out);
      }
    });
  });
}

}  // namespace rk::gaussians2d
