// The backward pass of interleaved splats on the CPU. Threads take tiles, and write a gradient for each entry
// of their lists. Those are added to the splats' in list order, so no sum depends on the thread count.
#include "core/threads.h"
#include "mvp/interleave_bwd.h"
#include "mvp/march_cpu.h"

namespace rk::mvp {

using namespace cpu;

namespace {

// Tiles are taken in bands with this many entries, or with one list if that is longer.
constexpr int kEntriesPerBand = 1 << 18;
constexpr int kPacketHeight = kRays / kPatchSize;

void accumulate(const SplatGradient& term, gaussians3d::Splat& splat, float* color) {
  store(&splat.x, load(&splat.x) + load(&term.splat.x));
  store3(color, load3(color) + term.color);
}

// Writes a gradient for each entry of the tile's list, from `entries[0]` on.
void tile_backward(const Inputs& in, const SavedForBackward& saved, const GradSums& sums,
                   const Gradients& grad, int tile, SplatGradient* entries) {
  const TileGrid& grid = in.splats.grid;
  const TileGrid::Corner corner = grid.corner(tile);
  const int first = in.splats.starts[tile];
  std::fill(entries, entries + (in.splats.ends[tile] - first), SplatGradient{});
  const auto emit = [&](const SplatFragment& fragment, const SplatGradient& term) {
    SplatGradient& sum = entries[fragment.list_index - first];
    accumulate(term, sum.splat, &sum.color.x);
  };
  for (int top = corner.y; top < corner.y + kTileHeight; top += kPacketHeight) {
    for (int left = corner.x; left < corner.x + kTileWidth; left += kPatchSize) {
      Packet packet;
      SplatBackward rays[kRays];
      int indices[kRays];
      packet.fill(saved.bvh, 0, [&](int k) {
        const int x = left + k % kPatchSize, y = top + k / kPatchSize;
        indices[k] = x < grid.width && y < grid.height ? int(grid.pixel(corner.image, x, y)) : -1;
        Ray ray = generate_ray(in.ray_source, indices[k]);
        rays[k] = SplatBackward(in, ray, saved, grad, indices[k]);
        return ray;
      });
      march(MixedMedium(in), saved.bvh, 0, packet, [&](int k, const Sample& sample, int, int step) {
        return rays[k].add_sample(sample, step, emit);
      });
      for (int k = 0; k < kRays; ++k) {
        const Vec2<float> grad_depths = rays[k].finish(emit);
        if (sums.depths && indices[k] >= 0) sums.depths[indices[k]] = grad_depths;
      }
    }
  }
}

}  // namespace

void splat_backward(const Device& device, const Inputs& in, OpMemory& memory, const SavedForBackward& saved,
                    const GradSums& sums, const Gradients& grad) {
  if (!grad.splats) return;
  const TiledSplats& lists = in.splats;
  const int tiles = lists.grid.tiles();
  int capacity = vmin(kEntriesPerBand, lists.starts[tiles]);
  for (int tile = 0; tile < tiles; ++tile) capacity = vmax(lists.ends[tile] - lists.starts[tile], capacity);
  SplatGradient* entries = memory.scratch.allocate<SplatGradient>(capacity);
  if (!memory.allocated) return;

  for (int first = 0; first < tiles;) {
    const int start = lists.starts[first];
    const int count = upper_bound(lists.starts + first + 1, tiles - first, start + capacity);
    parallel_for(device.threads, count, [&](int k) {
      tile_backward(in, saved, sums, grad, first + k, entries + (lists.starts[first + k] - start));
    });
    first += count;
    for (int list_index = start; list_index < lists.starts[first]; ++list_index) {
      const size_t splat_id = lists.ids[list_index];
      accumulate(entries[list_index - start], grad.splats[splat_id], grad.splat_colors + 3 * splat_id);
    }
  }
}

}  // namespace rk::mvp
