// The backward rasteriser of 3D Gaussians on the CPU (gsplat: the backward rasterizer of
// rasterize_to_pixels).
//
// Threads take tiles, and write a gradient for each entry of their lists. Those are then added to the splats'
// gradients in the order of the lists, so the sums do not depend on the threads.
#include "gaussians3d/rasterize_bwd_cpu.h"

#include "core/threads.h"

namespace rk::gaussians3d {

using namespace cpu;

namespace {

// Tiles are taken in bands, whose entries' gradients fit in this many bytes. A band holds any one list.
constexpr size_t kBandBytes = 16 << 20;

template <int C>
int band_capacity(int longest, int num_isects) {
  return clamp(int(kBandBytes / sizeof(EntryGradient<C>)), longest, num_isects);
}

int longest_list(const RasterizeInputs& in, const TileLists& lists) {
  int longest = 0;
  for (int tile = 0; tile < in.grid.tiles(); ++tile)
    longest = vmax(longest, lists.starts[tile + 1] - lists.starts[tile]);
  return longest;
}

template <int C>
int tile_gradients(const RasterizeInputs& in, ChannelRange channels, const TileLists& lists, int tile,
                   const RasterizeGradients& grad, EntryGradient<C>* entries) {
#ifdef __x86_64__
  if constexpr (C == 3) {
    if (uses_avx512()) return rasterize_bwd_tile_avx512(in, channels, lists, tile, grad, entries);
  }
#endif
  return with_options<C>(grad, [&]<class Options>(Options) {
    return rasterize_bwd_tile<VFloat, C, Options>(in, channels, lists, tile, grad, entries);
  });
}

template <int C>
void add_entry(const RasterizeInputs& in, ChannelRange channels, int primitive, int color_offset,
               const EntryGradient<C>& entry, const RasterizeGradients& grad) {
  store(&grad.splats[primitive].x, load(&grad.splats[primitive].x) + load(&entry.splat.x));
  if (grad.absgrad) {
    grad.absgrad[2 * size_t(primitive)] += entry.absgrad[0];
    grad.absgrad[2 * size_t(primitive) + 1] += entry.absgrad[1];
  }
  if (!grad.colors) return;
  float* color = grad.colors + size_t(primitive + color_offset) * in.channels + channels.first;
  for (int k = 0; k < channels.count; ++k) color[k] += entry.colors[k];
}

// Adds a band's entries to the splats' gradients. Each thread scans the whole band for its own range of
// Gaussians.
template <int C>
void add_band(int threads, const RasterizeInputs& in, ChannelRange channels, const TileLists& lists,
              Span tiles, const int* written, const EntryGradient<C>* entries,
              const RasterizeGradients& grad) {
  parallel_ranges(threads, in.grid.count, ceil_div(in.grid.count, threads), [&](int low, int high) {
    constexpr int kMaxSelected = 256;
    int selected[kMaxSelected];
    for (int tile = tiles.first; tile <= tiles.last; ++tile) {
      const int image = in.grid.corner(tile).image, color_offset = in.color_offset(image);
      const int first_primitive = image * in.grid.count + low, end = lists.starts[tile] + written[tile];
      for (int list_index = lists.starts[tile]; list_index < end;) {
        int count = 0;
        for (; list_index < end && count < kMaxSelected; ++list_index) {  // branchless
          selected[count] = list_index;
          count += unsigned(lists.isects.ids[list_index] - first_primitive) < unsigned(high - low);
        }
        for (int k = 0; k < count; ++k) {
          add_entry(in, channels, lists.isects.ids[selected[k]], color_offset,
                    entries[selected[k] - lists.starts[tiles.first]], grad);
        }
      }
    }
  });
}

template <int C>
struct Scratch {
  int capacity;
  int* written;  // for each tile
  EntryGradient<C>* entries;

  Scratch(Arena& arena, const RasterizeInputs& in, int longest, int num_isects)
      : capacity(band_capacity<C>(longest, num_isects)),
        written(arena.allocate<int>(in.grid.tiles())),
        entries(arena.allocate<EntryGradient<C>>(capacity)) {}
};

template <int C>
void rasterize_bwd_pass(int threads, const RasterizeInputs& in, ChannelRange channels, Arena arena,
                        const TileLists& lists, const RasterizeGradients& grad) {
  const Scratch<C> scratch(arena, in, longest_list(in, lists), lists.starts[in.grid.tiles()]);
  for (int first = 0; first < in.grid.tiles();) {
    const int start = lists.starts[first];
    const int count =
        upper_bound(lists.starts + first + 1, in.grid.tiles() - first, start + scratch.capacity);
    parallel_for(threads, count, [&](int k) {
      const int tile = first + k;
      scratch.written[tile] =
          tile_gradients<C>(in, channels, lists, tile, grad, scratch.entries + (lists.starts[tile] - start));
    });
    add_band(threads, in, channels, lists, {first, first + count - 1}, scratch.written, scratch.entries,
             grad);
    first += count;
  }
}

void clear(int threads, float* array, int rows, size_t columns) {
  if (!array) return;
  parallel_ranges(threads, rows, 1 << 15, [&](int begin, int end) {
    std::fill(array + begin * columns, array + end * columns, 0.f);
  });
}

}  // namespace

// The bound is that no list is longer than the count. The part that the lists do not need is never touched.
template <>
size_t Rasterizer<Cpu>::backward_bytes(const RasterizeInputs& in, int num_isects) const {
  size_t bytes = 0;
  for_each_pass(in.channels, [&](auto width, ChannelRange) {
    bytes = vmax(bytes, arena_bytes<Scratch<width()>>(in, in.grid.count, num_isects));
  });
  return bytes;
}

template <>
void Rasterizer<Cpu>::backward(const RasterizeInputs& in, void* scratch, const TileLists& lists,
                               const RasterizeGradients& grad) const {
  if (in.grid.primitives() == 0) return;
  clear(device.threads, &grad.splats->x, in.grid.primitives(), kSplatSize);
  clear(device.threads, grad.colors, in.grid.primitives() / in.images_per_color_set, in.channels);
  clear(device.threads, grad.absgrad, in.grid.primitives(), 2);
  for_each_pass(in.channels, [&](auto width, ChannelRange channels) {
    rasterize_bwd_pass<width()>(device.threads, in, channels, Arena(scratch), lists, grad);
  });
}

}  // namespace rk::gaussians3d
