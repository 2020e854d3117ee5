// The gradient of interleaved splats on the CPU. Threads take tiles, and leave a gradient for each entry of
// their lists. Those are added to the splats' in the order of the lists, so no sum depends on the threads.
#include "core/threads.h"
#include "mvp/interleave_bwd.h"
#include "mvp/march_cpu.h"

namespace rk::mvp {

using namespace cpu;

namespace {

// Tiles are taken in bands with this many entries, or with one list if that is longer.
constexpr int kEntriesInBand = 1 << 18;
constexpr int kPacketHeight = kRays / kPatchSize;

void accumulate(const SplatGradient& term, gaussians3d::Splat& splat, float* color) {
  store(&splat.x, load(&splat.x) + load(&term.splat.x));
  store3(color, load3(color) + term.color);
}

// `entries` starts at the tile's first.
void tile_backward(const Inputs& in, const SavedForBackward& kept, const Sums& sums, const Gradients& grad,
                   int tile, SplatGradient* entries) {
  const TileGrid& grid = in.splats.grid;
  const TileGrid::Corner corner = grid.corner(tile);
  const int first = in.splats.starts[tile];
  std::fill(entries, entries + (in.splats.ends[tile] - first), SplatGradient{});
  const auto emit = [&](const SplatFragment& fragment, const SplatGradient& term) {
    SplatGradient& sum = entries[fragment.entry - first];
    accumulate(term, sum.splat, &sum.color.x);
  };
  for (int top = corner.y; top < corner.y + kTileHeight; top += kPacketHeight) {
    for (int left = corner.x; left < corner.x + kTileWidth; left += kPatchSize) {
      Packet packet;
      SplatBackward rays[kRays];
      int indices[kRays];
      packet.fill(kept.tree, 0, [&](int k) {
        const int x = left + k % kPatchSize, y = top + k / kPatchSize;
        indices[k] = x < grid.width && y < grid.height ? int(grid.pixel(corner.image, x, y)) : -1;
        Ray ray = ray_of(in.sight, indices[k]);
        rays[k] = SplatBackward(in, ray, kept, grad, indices[k]);
        return ray;
      });
      march(MixedMedium(in), kept.tree, 0, packet,
            [&](int k, const Sample& sample, int, int step) { return rays[k].take(sample, step, emit); });
      for (int k = 0; k < kRays; ++k) {
        const Vec2<float> grad_depths = rays[k].finish(emit);
        if (sums.depths && indices[k] >= 0) sums.depths[indices[k]] = grad_depths;
      }
    }
  }
}

}  // namespace

template <>
void splat_backward<Cpu>(const Device& device, const Inputs& in, OpMemory& memory,
                         const SavedForBackward& kept, const Sums& sums, const Gradients& grad) {
  if (!grad.splats) return;
  const TiledSplats& lists = in.splats;
  const int tiles = lists.grid.tiles();
  int capacity = vmin(kEntriesInBand, lists.starts[tiles]);
  for (int tile = 0; tile < tiles; ++tile) capacity = vmax(lists.ends[tile] - lists.starts[tile], capacity);
  SplatGradient* entries = memory.scratch.allocate<SplatGradient>(capacity);
  if (!memory.allocated) return;

  for (int first = 0; first < tiles;) {
    const int start = lists.starts[first];
    const int count = upper_bound(lists.starts + first + 1, tiles - first, start + capacity);
    parallel_for(device.threads, count, [&](int k) {
      tile_backward(in, kept, sums, grad, first + k, entries + (lists.starts[first + k] - start));
    });
    first += count;
    for (int entry = start; entry < lists.starts[first]; ++entry) {
      const size_t item = lists.items[entry];
      accumulate(entries[entry - start], grad.splats[item], grad.splat_colors + 3 * item);
    }
  }
}

}  // namespace rk::mvp
