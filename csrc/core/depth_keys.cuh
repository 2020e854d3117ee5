// The first step of tile binning on CUDA: each primitive's key for the depth sort, and its number of tiles.
// A kernel that makes the primitives can take this step too, which saves reading them all again.
#pragma once

#include "core/radix_sort.cuh"
#include "core/tile_binning.h"

namespace rk {

// A count is one byte, so that gathering them all in depth order stays within the L2 cache. One that
// saturates is computed again.
constexpr int kSaturatedTileCount = UINT8_MAX;

struct DepthKeys {
  TileGrid grid;
  uint32_t* keys;  // null if none are to be written
  uint8_t* tile_counts;
  RadixDigits digits = {0, 32, kRadixBits};
  LookbackState* lookback;  // gets the keys' histograms, and the total of the counts
};

// Writes a thread's keys. All the block's threads construct one over a histogram in shared memory, and finish
// it.
class DepthKeyWriter {
 public:
  __device__ DepthKeyWriter(const DepthKeys& out, DigitHistogram& histogram)
      : out_(out), histogram_(histogram) {
    histogram.clear();
  }

  template <class Footprint>
  __device__ void write(int primitive, const Footprint& footprint) {
    TileBox box;
    const uint32_t key = depth_key_and_tiles(out_.grid, footprint, box);
    const int tiles = key == kDroppedKey ? 0 : box.tiles();
    out_.keys[primitive] = key, out_.tile_counts[primitive] = vmin(tiles, kSaturatedTileCount);
    histogram_.add(out_.digits, key);
    num_isects_ += tiles;
  }

  __device__ void finish() {
    const unsigned long long total = warp_sum(num_isects_);
    if (lane_id() == 0 && total) atomicAdd(&out_.lookback->total, total);
    histogram_.flush(out_.lookback);
  }

 private:
  const DepthKeys& out_;
  DigitHistogram& histogram_;
  unsigned long long num_isects_ = 0;
};

}  // namespace rk
