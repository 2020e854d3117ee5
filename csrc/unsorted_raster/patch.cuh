// How a warp brings the pixels of its patch, one to a lane, together with the items that may cover them.
//
// A small item covers few of the 32. So the warp lays out a batch of items in shared memory, and each lane
// then goes through those whose boxes hold its own pixel. The larger the batch, the more even the lanes'
// shares.
#pragma once

#include "core/loose_grid.cuh"
#include "unsorted_raster/grid_index.h"

namespace rk::unsorted_raster {

constexpr int kPatchWidth = 8, kPatchHeight = kWarpSize / kPatchWidth;

struct alignas(8) Visitor {
  int place;      // in the filing
  unsigned mask;  // the lanes whose pixels its box holds
};

// Hands a warp the items whose boxes touch its patch, 32 at a time. All lanes call everything.
class FilingWalk {
  static constexpr int kLoads = 3, kCapacity = (kLoads + 1) * kWarpSize;

 public:
  using Queue = Visitor[kCapacity];

  __device__ FilingWalk(const Filing& filing, const GridCandidates& candidates, const PixelBox& patch,
                        Queue& queue)
      : boxes_(filing.boxes),
        candidates_(candidates),
        patch_(patch),
        queue_(queue),
        size_(candidates_.size()) {}

  __device__ bool done() const { return head_ == tail_ && first_ >= size_; }

  // In order, by lane. When they run out, the last lanes' masks are zero.
  __device__ Visitor next() {
    while (tail_ - head_ < kWarpSize && first_ < size_) enqueue();
    __syncwarp();
    const int count = vmin(int(tail_ - head_), kWarpSize);
    const Visitor mine = lane_id() < count ? queue_[(head_ + lane_id()) % kCapacity] : Visitor{};
    head_ += count;
    __syncwarp();
    return mine;
  }

 private:
  __device__ unsigned lanes_in(const PixelBox& box) const {
    constexpr unsigned kFirstColumn = kFullMask / ((1u << kPatchWidth) - 1);
    const PixelBox own = box.clipped_to(patch_).translated(-patch_.left, -patch_.top);
    const unsigned columns = (2u << own.right) - (1u << own.left);
    return columns * (kFirstColumn >> (kPatchHeight - own.height()) * kPatchWidth) << own.top * kPatchWidth;
  }

  __device__ void enqueue() {
    int places[kLoads];
    PixelBox boxes[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int candidate = first_ + k * kWarpSize + lane_id();
      places[k] = candidates_[candidate];
      boxes[k] = candidate < size_ ? boxes_[places[k]] : PixelBox::none();
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const bool touches = boxes[k].overlaps(patch_);
      const unsigned touching = warp_ballot(touches);
      if (touches)
        queue_[(tail_ + __popc(touching & lanemask_lt())) % kCapacity] = {places[k], lanes_in(boxes[k])};
      tail_ += __popc(touching);
    }
    first_ += kLoads * kWarpSize;
  }

  const PixelBox* boxes_;
  const GridCandidates candidates_;
  const PixelBox patch_;
  Visitor* queue_;
  int size_, first_ = 0;
  unsigned head_ = 0, tail_ = 0;
};

// Bit j of lane k's word becomes bit k of lane j's. Each round swaps two quarters of every square of bits.
__device__ inline unsigned transposed(unsigned word) {
#pragma unroll
  for (int half = kWarpSize / 2; half > 0; half /= 2) {
    const unsigned low_bits = kFullMask / ((1u << half) + 1), other = __shfl_xor_sync(kFullMask, word, half);
    word = lane_id() & half ? (word & ~low_bits) | (other >> half & low_bits)
                            : (word & low_bits) | (other << half & ~low_bits);
  }
  return word;
}

// A warp's shared memory. A batch has up to kMaxWords times 32 items.
template <class Pass, int kMaxWords>
class PatchDesk {
  using Entry = typename Pass::Entry;
  static constexpr int kBatchBytes = 6144;
  static constexpr int kWords = std::clamp(kBatchBytes / int(kWarpSize * sizeof(Entry)), 1, kMaxWords);

 public:
  __device__ void add_all(const Filing& filing, const GridCandidates& candidates, const PixelBox& patch,
                          const Pass& pass, typename Pass::State& state) {
    for (FilingWalk walk(filing, candidates, patch, queue_); !walk.done();) {
      unsigned mine[kWords];  // a bit for each entry
      lay_out(filing, pass, walk, mine);
      add_own(pass, state, mine);
    }
  }

 private:
  __device__ void lay_out(const Filing& filing, const Pass& pass, FilingWalk& walk, unsigned* mine) {
    int items[kWords];
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      items[k] = -1, mine[k] = 0;
      if (walk.done()) continue;
      const Visitor visitor = walk.next();
      if (visitor.mask) items[k] = __ldg(filing.order + visitor.place);
      mine[k] = transposed(visitor.mask);
    }
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      const int slot = k * kWarpSize + lane_id();
      if (items[k] >= 0) entries_[slot] = pass.entry(items[k]), items_[slot] = items[k];
    }
    __syncwarp();
  }

  // A lane that has used up a word moves on to the next without waiting for the others.
  __device__ void add_own(const Pass& pass, typename Pass::State& state, unsigned* mine) const {
    for (int first = 0;;) {
      if (!mine[0]) {
#pragma unroll
        for (int k = 0; k < kWords; ++k) mine[k] = k + 1 < kWords ? mine[k + 1] : 0;
        first += kWarpSize;
      }
      if (__all_sync(kFullMask, first >= kWords * kWarpSize)) return;
      if (mine[0]) {
        const int slot = first + first_lane(mine[0]);
        mine[0] &= mine[0] - 1;
        pass.add(state, Entry(entries_[slot]), items_[slot]);
      }
    }
  }

  Entry entries_[kWords * kWarpSize];
  int items_[kWords * kWarpSize];
  FilingWalk::Queue queue_;
};

}  // namespace rk::unsorted_raster
