// The forward inner loop on CUDA: a warp visits the primitives that may cover its patch, one pixel to a lane.
//
// A small primitive covers few of the 32 pixels. So the warp stages a batch of primitives in shared memory,
// and each lane then visits those whose boxes contain its own pixel. The larger the batch, the better the
// lanes' load is balanced.
#pragma once

#include "core/loose_grid.cuh"
#include "unsorted_raster/grid_index.h"

namespace rk::unsorted_raster {

constexpr int kPatchWidth = 8, kPatchHeight = kWarpSize / kPatchWidth;

struct alignas(8) QueuedPrimitive {
  int index;      // in the grid index
  unsigned mask;  // the lanes whose pixels its box contains
};

// Gives a warp the primitives whose boxes overlap its patch, 32 at a time. Every lane must make every call.
class CandidateIterator {
  static constexpr int kLoads = 3, kCapacity = (kLoads + 1) * kWarpSize;

 public:
  using Queue = QueuedPrimitive[kCapacity];

  __device__ CandidateIterator(const GridIndex& grid_index, const GridCandidates& candidates,
                               const PixelBox& patch, Queue& queue)
      : boxes_(grid_index.boxes),
        candidates_(candidates),
        patch_(patch),
        queue_(queue),
        size_(candidates_.size()) {}

  __device__ bool done() const { return head_ == tail_ && first_ >= size_; }

  // The next 32 primitives, in order by lane. When they run out, the last lanes' masks are zero.
  __device__ QueuedPrimitive next() {
    while (tail_ - head_ < kWarpSize && first_ < size_) enqueue();
    __syncwarp();
    const int count = vmin(int(tail_ - head_), kWarpSize);
    const QueuedPrimitive queued =
        lane_id() < count ? queue_[(head_ + lane_id()) % kCapacity] : QueuedPrimitive{};
    head_ += count;
    __syncwarp();
    return queued;
  }

 private:
  __device__ unsigned lane_mask(const PixelBox& box) const {
    constexpr unsigned kFirstColumn = kFullMask / ((1u << kPatchWidth) - 1);
    const PixelBox local = box.clipped_to(patch_).translated(-patch_.left, -patch_.top);
    const unsigned columns = (2u << local.right) - (1u << local.left);
    return columns * (kFirstColumn >> (kPatchHeight - local.height()) * kPatchWidth)
           << local.top * kPatchWidth;
  }

  __device__ void enqueue() {
    int indices[kLoads];
    PixelBox boxes[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int candidate = first_ + k * kWarpSize + lane_id();
      indices[k] = candidates_[candidate];
      boxes[k] = candidate < size_ ? boxes_[indices[k]] : PixelBox::none();
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const bool overlaps = boxes[k].overlaps(patch_);
      const unsigned ballot = warp_ballot(overlaps);
      if (overlaps)
        queue_[(tail_ + __popc(ballot & lanemask_lt())) % kCapacity] = {indices[k], lane_mask(boxes[k])};
      tail_ += __popc(ballot);
    }
    first_ += kLoads * kWarpSize;
  }

  const PixelBox* boxes_;
  const GridCandidates candidates_;
  const PixelBox patch_;
  QueuedPrimitive* queue_;
  int size_, first_ = 0;
  unsigned head_ = 0, tail_ = 0;
};

// Transposes a 32x32 bit matrix: bit j of lane k's word becomes bit k of lane j's. Each round swaps the
// off-diagonal quarters of every block of bits.
__device__ inline unsigned warp_bit_transpose(unsigned word) {
#pragma unroll
  for (int half = kWarpSize / 2; half > 0; half /= 2) {
    const unsigned low_bits = kFullMask / ((1u << half) + 1), other = __shfl_xor_sync(kFullMask, word, half);
    word = lane_id() & half ? (word & ~low_bits) | (other >> half & low_bits)
                            : (word & low_bits) | (other << half & ~low_bits);
  }
  return word;
}

// A warp's shared memory, and the loop that uses it. A batch has up to kMaxWords times 32 primitives.
template <class Pass, int kMaxWords>
class SharedStorage {
  using Entry = typename Pass::Entry;
  static constexpr int kBatchBytes = 6144;
  static constexpr int kWords = std::clamp(kBatchBytes / int(kWarpSize * sizeof(Entry)), 1, kMaxWords);

 public:
  __device__ void add_candidates(const GridIndex& grid_index, const GridCandidates& candidates,
                                 const PixelBox& patch, const Pass& pass, typename Pass::State& state) {
    for (CandidateIterator iterator(grid_index, candidates, patch, queue_); !iterator.done();) {
      unsigned pending[kWords];  // a bit for each entry
      stage_batch(grid_index, pass, iterator, pending);
      add_staged(pass, state, pending);
    }
  }

 private:
  __device__ void stage_batch(const GridIndex& grid_index, const Pass& pass, CandidateIterator& iterator,
                              unsigned* pending) {
    int ids[kWords];
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      ids[k] = -1, pending[k] = 0;
      if (iterator.done()) continue;
      const QueuedPrimitive queued = iterator.next();
      if (queued.mask) ids[k] = __ldg(grid_index.ids + queued.index);
      pending[k] = warp_bit_transpose(queued.mask);
    }
#pragma unroll
    for (int k = 0; k < kWords; ++k) {
      const int slot = k * kWarpSize + lane_id();
      if (ids[k] >= 0) entries_[slot] = pass.entry(ids[k]), ids_[slot] = ids[k];
    }
    __syncwarp();
  }

  // Adds the staged entries that cover this lane's pixel. A lane that has used up a word of `pending` moves
  // on to the next without waiting for the others.
  __device__ void add_staged(const Pass& pass, typename Pass::State& state, unsigned* pending) const {
    for (int first = 0;;) {
      if (!pending[0]) {
#pragma unroll
        for (int k = 0; k < kWords; ++k) pending[k] = k + 1 < kWords ? pending[k + 1] : 0;
        first += kWarpSize;
      }
      if (__all_sync(kFullMask, first >= kWords * kWarpSize)) return;
      if (pending[0]) {
        const int slot = first + first_lane(pending[0]);
        pending[0] &= pending[0] - 1;
        pass.add(state, Entry(entries_[slot]), ids_[slot]);
      }
    }
  }

  Entry entries_[kWords * kWarpSize];
  int ids_[kWords * kWarpSize];
  CandidateIterator::Queue queue_;
};

}  // namespace rk::unsorted_raster
