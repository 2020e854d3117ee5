// Thins out the longest lists before they are blended.
//
// One warp walks a patch's list in order, until all its pixels have stopped. A crowd that covers only some of
// them, such as a whole scene seen from afar, would keep it busy to the last entry. Yet a pixel stops after
// 2,345 layers at most, so nearly all of such a list touches only pixels that have stopped. A block finds
// those entries, thousands at a time, and drops them. No pixel would have blended them, so no result changes.
#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "gaussians3d/binning.h"

namespace rk::gaussians3d {
namespace {

// The shortest list that is thinned.
constexpr int kCrowd = 1 << 15;
constexpr int kEntriesPerThread = 2, kRound = kMaxBlockSize * kEntriesPerThread;

// Transmittance is at most exp(-Σ alpha), so a pixel has stopped by the sum -ln(kMinTransmittance) = 9.2.
// These two leave room for rounding, which is not the blend's.
constexpr float kStoppingSum = 10.f, kPowerSlack = 0.02f;
// Alphas are summed as integers, so that the lists are the same each time.
constexpr float kAlphaUnits = 1 << 16;

// Which of a tile's pixels may still blend. It lies in shared memory, and all threads call its changes.
class Openings {
  static_assert(kTileWidth == kWarpSize && kTileWidth * kTileHeight <= kMaxBlockSize);

 public:
  __device__ void start(const PixelBox& tile) {
    if (threadIdx.x < kTileWidth * kTileHeight) {
      sums_[row()][lane_id()] = row() < tile.height() && lane_id() < tile.width() ? 0 : kStopped;
    }
    settle();
  }

  // Closes the pixels that the entries so far have stopped. False if none is left.
  __device__ bool settle() {
    __syncthreads();
    const bool open = row() < kTileHeight && sums_[row()][lane_id()] < kStopped;
    const unsigned columns = warp_ballot(open);
    if (lane_id() == 0 && row() < kTileHeight) open_[row()] = columns;
    return __syncthreads_or(open);
  }

  // Adds a splat to the open pixels that it covers, and returns whether it may cover any.
  __device__ bool add(const Splat& splat, const PixelBox& tile) {
    const Ellipse ellipse = Footprints::of(splat);
    const LocalConic local_conic =
        LocalConic::from_splat(splat, tile.left + .5f - splat.x, tile.top + .5f - splat.y);
    const Span rows = span_around(ellipse.y, ellipse.half_height(), {tile.top, tile.bottom});
    bool covers = false;
    for (int y = rows.first - tile.top; y <= rows.last - tile.top; ++y) {
      const Span span = ellipse.columns({tile.top + y, tile.top + y}, {tile.left, tile.right});
      if (span.first > span.last) continue;
      unsigned left = open_[y] & ((2u << (span.last - tile.left)) - (1u << (span.first - tile.left)));
      for (covers |= left != 0; left; left &= left - 1) {
        const int x = first_lane(left);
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
  unsigned open_[kTileHeight];  // a bit for each column
};

// A crowd's list holds a multiple of kCrowd among its places. The block of the first such multiple takes it.
__global__ void __launch_bounds__(kMaxBlockSize) thin_lists(RasterizeInputs in, TileLists lists) {
  using Scan = cub::BlockScan<int, kMaxBlockSize, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ Openings openings;
  const int probe = blockIdx.x * kCrowd;
  if (probe >= lists.starts[in.grid.tiles()]) return;
  const int tile = lists.isects.keys[probe] >> kPatchesPerTile;  // thinning leaves every key's tile as it is
  const int begin = lists.starts[tile], end = lists.starts[tile + 1];
  if (end - begin < kCrowd || probe - begin >= kCrowd) return;

  const TileGrid::Corner corner = in.grid.corner(tile);
  const PixelBox pixels = PixelBox::from_size(kTileWidth, kTileHeight)
                              .translated(corner.x, corner.y)
                              .clipped_to(in.grid.bounds());
  openings.start(pixels);
  int written = begin;
  for (int first = begin; first < end; first += kRound) {
    uint32_t keys[kEntriesPerThread];
    int items[kEntriesPerThread], kept[kEntriesPerThread], ranks[kEntriesPerThread], count;
    Splat splats[kEntriesPerThread];
    const int mine = first + threadIdx.x * kEntriesPerThread;
#pragma unroll
    for (int k = 0; k < kEntriesPerThread; ++k) {
      const int list_index = vmin(mine + k, end - 1);
      keys[k] = lists.isects.keys[list_index], items[k] = lists.isects.ids[list_index],
      splats[k] = in.splats[items[k]];
    }
#pragma unroll
    for (int k = 0; k < kEntriesPerThread; ++k) kept[k] = mine + k < end && openings.add(splats[k], pixels);
    Scan(scan).ExclusiveSum(kept, ranks, count);  // after its barrier, the round has been read
#pragma unroll
    for (int k = 0; k < kEntriesPerThread; ++k) {
      if (kept[k])
        lists.isects.keys[written + ranks[k]] = keys[k], lists.isects.ids[written + ranks[k]] = items[k];
    }
    written += count;
    if (!openings.settle()) break;
  }
  if (threadIdx.x == 0) lists.ends[tile] = written;
}

}  // namespace

void cull_saturated_entries(const Device& device, const RasterizeInputs& in, const TileLists& lists) {
  if (lists.capacity < kCrowd) return;
  Stream(device).launch_blocks(thin_lists, ceil_div(lists.capacity, kCrowd), kMaxBlockSize, in, lists);
}

}  // namespace rk::gaussians3d
