// How a warp brings the pixels of its patch, one to a lane, together with the items that may cover them.
//
// A small item covers few of the 32. So the warp lays out a batch of items in shared memory, and each lane
// then goes through those whose boxes hold its own pixel. The larger the batch, the more even the lanes'
// shares.
#pragma once

#include "core/loose_grid.cuh"
#include "unsorted_raster/grid_index.h"

namespace rk::unsorted_raster {

constexpr int kPatchWidth = 8, kPatchHeight = kWarp / kPatchWidth;

struct alignas(8) Visitor {
  int place;      // in the filing
  unsigned mask;  // the lanes whose pixels its box holds
};

// Hands a warp the items whose boxes touch its patch, 32 at a time. All lanes call everything.
class FilingWalk {
  static constexpr int kLoads = 3, kCapacity = (kLoads + 1) * kWarp;

 public:
  using Queue = Visitor[kCapacity];

  __device__ FilingWalk(const Filing& filing, const Candidates& candidates, const Box& patch, Queue& queue)
      : boxes_(filing.boxes),
        candidates_(candidates),
        patch_(patch),
        queue_(queue),
        size_(candidates_.size()) {}

  __device__ bool done() const { return head_ == tail_ && first_ >= size_; }

  // In order, by lane. When they run out, the last lanes' masks are zero.
  __device__ Visitor next() {
    while (tail_ - head_ < kWarp && first_ < size_) enqueue();
    __syncwarp();
    const int count = lesser(int(tail_ - head_), kWarp);
    const Visitor mine = lane_index() < count ? queue_[(head_ + lane_index()) % kCapacity] : Visitor{};
    head_ += count;
    __syncwarp();
    return mine;
  }

 private:
  __device__ unsigned lanes_in(const Box& box) const {
    constexpr unsigned kFirstColumn = kAllLanes / ((1u << kPatchWidth) - 1);
    const Box own = box.within(patch_).moved(-patch_.left, -patch_.top);
    const unsigned columns = (2u << own.right) - (1u << own.left);
    return columns * (kFirstColumn >> (kPatchHeight - own.height()) * kPatchWidth) << own.top * kPatchWidth;
  }

  __device__ void enqueue() {
    int places[kLoads];
    Box boxes[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int candidate = first_ + k * kWarp + lane_index();
      places[k] = candidates_[candidate];
      boxes[k] = candidate < size_ ? boxes_[places[k]] : Box::none();
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const bool touches = boxes[k].touches(patch_);
      const unsigned touching = lanes_where(touches);
      if (touches)
        queue_[(tail_ + __popc(touching & lanes_below())) % kCapacity] = {places[k], lanes_in(boxes[k])};
      tail_ += __popc(touching);
    }
    first_ += kLoads * kWarp;
  }

  const Box* boxes_;
  const Candidates candidates_;
  const Box patch_;
  Visitor* queue_;
  int size_, first_ = 0;
  unsigned head_ = 0, tail_ = 0;
};

// Bit j of lane k's word becomes bit k of lane j's. Each round swaps two quarters of every square of bits.
__device__ inline unsigned transposed(unsigned word) {
#pragma unroll
  for (int half = kWarp / 2; half > 0; half /= 2) {
    const unsigned low_bits = kAllLanes / ((1u << half) + 1), other = __shfl_xor_sync(kAllLanes, word, half);
    word = lane_index() & half ? (word & ~low_bits) | (other >> half & low_bits)
                               : (word & low_bits) | (other << half & ~low_bits);
  }
  return word;
}

// A warp's shared memory. A batch has up to kMostWords times 32 items.
template <class Pass, int kMostWords>
class PatchDesk {
  using Entry = typename Pass::Entry;
  static constexpr int kBatchBytes = 6144;
  static constexpr int kWords = std::clamp(kBatchBytes / int(kWarp * sizeof(Entry)), 1, kMostWords);

 public:
  __device__ void add_all(const Filing& filing, const Candidates& candidates, const Box& patch,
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
      const int slot = k * kWarp + lane_index();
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
        first += kWarp;
      }
      if (__all_sync(kAllLanes, first >= kWords * kWarp)) return;
      if (mine[0]) {
        const int slot = first + first_lane(mine[0]);
        mine[0] &= mine[0] - 1;
        pass.add(state, Entry(entries_[slot]), items_[slot]);
      }
    }
  }

  Entry entries_[kWords * kWarp];
  int items_[kWords * kWarp];
  FilingWalk::Queue queue_;
};

}  // namespace rk::unsorted_raster
