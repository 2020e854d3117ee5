// Load balancing for the CUDA rasteriser: culls from the longest tile lists the entries that touch only
// saturated pixels.
//
// One warp traverses a patch's list in order, until all its pixels have stopped. A dense cluster that covers
// only some of them, such as a whole scene seen from afar, would keep it busy to the last entry. Yet a pixel
// stops after 2,345 splats at most, so nearly all of such a list touches only pixels that have stopped. A
// block finds those entries, thousands at a time, and drops them. No pixel would have composited them, so no
// result changes.
#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "gaussians3d/binning.h"

namespace rk::gaussians3d {
namespace {

// The shortest list that is culled.
constexpr int kMinListLength = 1 << 15;
constexpr int kEntriesPerThread = 2, kEntriesPerRound = kMaxBlockSize * kEntriesPerThread;

// Transmittance is at most exp(-Σ alpha), so a pixel has stopped by the sum -ln(kMinTransmittance) = 9.2.
// These two leave a margin for rounding, which differs from the rasteriser's.
constexpr float kStoppingSum = 10.f, kPowerSlack = 0.02f;
// Alphas are summed in fixed point, so that the lists are deterministic.
constexpr float kAlphaUnits = 1 << 16;

// The pixels of a tile that may still composite. It is in shared memory, and all threads call `init` and
// `update`.
class ActivePixelMask {
  static_assert(kTileWidth == kWarpSize && kTileWidth * kTileHeight <= kMaxBlockSize);

 public:
  __device__ void init(const PixelBox& tile) {
    if (threadIdx.x < kTileWidth * kTileHeight) {
      sums_[row()][lane_id()] = row() < tile.height() && lane_id() < tile.width() ? 0 : kStopped;
    }
    update();
  }

  // Deactivates the pixels that the entries so far have stopped. Returns whether any is still active.
  __device__ bool update() {
    __syncthreads();
    const bool active = row() < kTileHeight && sums_[row()][lane_id()] < kStopped;
    const unsigned columns = warp_ballot(active);
    if (lane_id() == 0 && row() < kTileHeight) active_[row()] = columns;
    return __syncthreads_or(active);
  }

  // Adds a splat's alpha to the active pixels that it covers, and returns whether it may cover any.
  __device__ bool add(const Splat& splat, const PixelBox& tile) {
    const Ellipse ellipse = Footprints::from_splat(splat);
    const LocalConic local_conic =
        LocalConic::from_splat(splat, tile.left + .5f - splat.x, tile.top + .5f - splat.y);
    const Span rows = span_around(ellipse.y, ellipse.half_height(), {tile.top, tile.bottom});
    bool covers = false;
    for (int y = rows.first - tile.top; y <= rows.last - tile.top; ++y) {
      const Span span = ellipse.columns({tile.top + y, tile.top + y}, {tile.left, tile.right});
      if (span.first > span.last) continue;
      unsigned remaining = active_[y] & ((2u << (span.last - tile.left)) - (1u << (span.first - tile.left)));
      for (covers |= remaining != 0; remaining; remaining &= remaining - 1) {
        const int x = first_lane(remaining);
        const Sample<float> sample = local_conic.at(float(x), float(y));
        if (sample.power < kLogMinAlpha + kPowerSlack) continue;
        atomicAdd(&sums_[y][x], int(vmin(sample.alpha, kMaxAlpha) * kAlphaUnits));
      }
    }
    return covers;
  }

 private:
  static constexpr int kStopped = int(kStoppingSum * kAlphaUnits);

  __device__ static int row() { return threadIdx.x / kWarpSize; }

  int sums_[kTileHeight][kTileWidth];
  unsigned active_[kTileHeight];  // a bit for each column
};

// Culls one long list for each block. Such a list has a multiple of kMinListLength among its indices, and the
// block of the first such multiple takes it.
__global__ void __launch_bounds__(kMaxBlockSize) cull_saturated_kernel(RasterizeInputs in, TileLists lists) {
  using Scan = cub::BlockScan<int, kMaxBlockSize, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ ActivePixelMask active_pixels;
  const int probe = blockIdx.x * kMinListLength;
  if (probe >= lists.starts[in.grid.tiles()]) return;
  const int tile = lists.isects.keys[probe] >> kPatchesPerTile;  // culling changes no key's tile
  const int begin = lists.starts[tile], end = lists.starts[tile + 1];
  if (end - begin < kMinListLength || probe - begin >= kMinListLength) return;

  const TileGrid::Corner corner = in.grid.corner(tile);
  const PixelBox pixels = PixelBox::from_size(kTileWidth, kTileHeight)
                              .translated(corner.x, corner.y)
                              .clipped_to(in.grid.bounds());
  active_pixels.init(pixels);
  int written = begin;
  for (int first = begin; first < end; first += kEntriesPerRound) {
    uint32_t keys[kEntriesPerThread];
    int ids[kEntriesPerThread], keep[kEntriesPerThread], ranks[kEntriesPerThread], count;
    Splat splats[kEntriesPerThread];
    const int thread_first = first + threadIdx.x * kEntriesPerThread;
#pragma unroll
    for (int k = 0; k < kEntriesPerThread; ++k) {
      const int list_index = vmin(thread_first + k, end - 1);
      keys[k] = lists.isects.keys[list_index], ids[k] = lists.isects.ids[list_index],
      splats[k] = in.splats[ids[k]];
    }
#pragma unroll
    for (int k = 0; k < kEntriesPerThread; ++k)
      keep[k] = thread_first + k < end && active_pixels.add(splats[k], pixels);
    Scan(scan).ExclusiveSum(keep, ranks, count);  // after its barrier, the round has been read
#pragma unroll
    for (int k = 0; k < kEntriesPerThread; ++k) {
      if (keep[k])
        lists.isects.keys[written + ranks[k]] = keys[k], lists.isects.ids[written + ranks[k]] = ids[k];
    }
    written += count;
    if (!active_pixels.update()) break;
  }
  if (threadIdx.x == 0) lists.ends[tile] = written;
}

}  // namespace

void cull_saturated_entries(const Device& device, const RasterizeInputs& in, const TileLists& lists) {
  if (lists.capacity < kMinListLength) return;
  Stream(device).launch_blocks(cull_saturated_kernel, ceil_div(lists.capacity, kMinListLength), kMaxBlockSize,
                               in, lists);
}

}  // namespace rk::gaussians3d
