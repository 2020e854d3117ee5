// The Driver of op.h on the GPU. Forward, a warp owns a patch of pixels. Backward, a team owns an item.
#pragma once

#include "core/grid.cuh"
#include "core/radix_sort.cuh"
#include "core/team.cuh"
#include "surfaces/filing.h"
#include "surfaces/op.h"
#include "surfaces/stamps.h"

namespace rk::surfaces {

constexpr int kPatchWidth = 8, kPatchHeight = kWarp / kPatchWidth, kDrawWarps = 4;

// The coarsest levels of the grid that a warp, and 8 lanes, gather over: boxes up to 65 and 17 pixels.
constexpr int kLastWarpLevel = 5 - kCellShift, kLastSmallLevel = 3 - kCellShift;

template <class Project>
__global__ void __launch_bounds__(kBlock)
    project_items(const __grid_constant__ Filing filing, const Project project, Box* boxes, uint32_t* keys,
                  Digits digits, SortLedger* ledger) {
  __shared__ DigitCounter counter;
  counter.clear();
  const Canvas& canvas = project.in.canvas;
  for (int64_t item = thread_index(); item < canvas.items(); item += gridDim.x * kBlock) {
    const int picture = canvas.picture_of(int(item));
    const Box box = boxes[item] = project(project.in.cameras.template at<float>(picture), int(item));
    const uint32_t key = keys[item] = filing.key(picture, box);
    counter.add(digits, key);
  }
  counter.hand_in(ledger);
}

// A thread for each cell, and then one for each item.
static __global__ void finish_filing(Filing filing, const Box* boxes, const uint32_t* keys, const int* drawn) {
  const int64_t place = thread_index() - filing.grid.keys();
  if (place < 0) {
    filing.find_start(int(thread_index()), keys, *drawn);
  } else if (place < *drawn) {
    filing.boxes[place] = boxes[filing.order[place]];
  }
}

// Hands a warp the items whose boxes touch its patch, 32 at a time. All lanes call everything.
class FilingWalk {
  static constexpr int kLoads = 3, kCapacity = (kLoads + 1) * kWarp;

 public:
  using Queue = int[kCapacity];

  __device__ FilingWalk(const Filing& filing, int picture, const Box& patch, Queue& queue)
      : filing_(filing), candidates_(filing.grid, filing.starts, picture, patch), patch_(patch), queue_(queue) {}

  // Gives the first lanes an item each, in order, and returns how many. It is 32 until they run out.
  __device__ int next(int& item) {
    for (const int size = candidates_.size(); tail_ - head_ < kWarp && first_ < size;) enqueue(size);
    __syncwarp();
    const int count = lesser(int(tail_ - head_), kWarp);
    if (lane_index() < count) item = __ldg(filing_.order + queue_[(head_ + lane_index()) % kCapacity]);
    head_ += count;
    __syncwarp();
    return count;
  }

 private:
  __device__ void enqueue(int size) {
    int places[kLoads];
    Box boxes[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int candidate = first_ + k * kWarp + lane_index();
      places[k] = candidates_[candidate];
      boxes[k] = candidate < size ? filing_.boxes[places[k]] : Box::none();
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const bool touches = boxes[k].touches(patch_);
      const unsigned touching = __ballot_sync(kAllLanes, touches);
      if (touches) queue_[(tail_ + __popc(touching & lanes_below())) % kCapacity] = places[k];
      tail_ += __popc(touching);
    }
    first_ += kLoads * kWarp;
  }

  const Filing& filing_;
  const Candidates candidates_;
  const Box patch_;
  int* queue_;
  int first_ = 0;
  unsigned head_ = 0, tail_ = 0;
};

template <class Pass>
__device__ void add_entries(const Pass& pass, typename Pass::State& state, const typename Pass::Entry* entries,
                            int count) {
  if constexpr (Pass::kSift) {
    unsigned mine = 0;
#pragma unroll
    for (int k = 0; k < kWarp; ++k) mine |= pass.covers(state, entries[k]) ? 1u << k : 0;
    for (mine &= kAllLanes >> (kWarp - count); mine; mine &= mine - 1) pass.add(state, entries[__ffs(mine) - 1]);
  } else {
#pragma unroll 4
    for (int k = 0; k < count; ++k) pass.add(state, entries[k]);
  }
}

template <class Pass>
__global__ void __launch_bounds__(kDrawWarps* kWarp)
    draw_patches(const __grid_constant__ Filing filing, Canvas canvas, const Pass pass) {
  __shared__ FilingWalk::Queue queues[kDrawWarps];
  __shared__ typename Pass::Entry staged[kDrawWarps][kWarp];
  const int warp = threadIdx.x / kWarp, task = blockIdx.x * kDrawWarps + warp;
  const Tiling patches = {canvas.width, canvas.height, kPatchWidth, kPatchHeight};
  const int picture = task / patches.count();
  if (picture >= canvas.pictures) return;
  const Box patch = patches.tile(task % patches.count());
  const auto stamp = Stamp<float>::at(canvas, picture, patch.left + lane_index() % kPatchWidth,
                                      patch.top + lane_index() / kPatchWidth);
  const bool inside = stamp.left <= patch.right && stamp.top <= patch.bottom;

  typename Pass::State state;
  pass.start(state, stamp);
  do {
    FilingWalk walk(filing, picture, patch, queues[warp]);
    int item = 0;
    while (const int count = walk.next(item)) {
      if (lane_index() < count) staged[warp][lane_index()] = pass.entry(item);
      __syncwarp();
      add_entries(pass, state, staged[warp], count);
    }
  } while (__any_sync(kAllLanes, inside && pass.again(state, stamp)));
  if (inside) pass.finish(state, stamp);
}

template <class Body>
__global__ void __launch_bounds__(kBlock) visit_pixels(Canvas canvas, const Body body) {
  const int64_t row = thread_index() / canvas.width;
  if (row >= int64_t(canvas.pictures) * canvas.height) return;
  body(Stamp<float>::at(canvas, int(row / canvas.height), int(thread_index() % canvas.width),
                        int(row % canvas.height)));
}

// The team's threads take the box's pixels in turn, as if its rows were one.
template <class Team, class Visit>
__device__ void for_each_pixel(Team team, const Box& box, Visit visit) {
  const unsigned width = box.width(), down = team.size() / width, across = team.size() - down * width;
  const unsigned row = team.rank() / width;
  for (int x = box.left + team.rank() - row * width, y = box.top + row; y <= box.bottom;) {
    visit(x, y);
    x += across, y += down;
    if (x > box.right) x -= width, ++y;
  }
}

template <class Pass>
__global__ void __launch_bounds__(kBlock, 4)
    gather_items(const __grid_constant__ Filing filing, Canvas canvas, const Pass pass) {
  static_assert(kSums == kOctet);
  const int large_end = filing.starts[filing.grid.first_key(kLastWarpLevel)];
  const int middle_end = filing.starts[filing.grid.first_key(kLastSmallLevel)];
  for_each_team(gridDim.x, large_end, middle_end, filing.drawn(), [&](auto team, int place) {
    float sums[kSums] = {};
    const int item = place < 0 ? 0 : filing.order[place], picture = canvas.picture_of(item);
    if (place >= 0) {
      const auto entry = pass.entry(item);
      for_each_pixel(team, Box(filing.boxes[place]),
                     [&](int x, int y) { pass.add(entry, Stamp<float>::at(canvas, picture, x, y), sums); });
    }
    const float total = team.total(sums);
    if (place >= 0 && team.rank() < kSums) pass.store(item, team.rank(), total);
  });
}

// A warp for each part of a camera's gradient.
template <class Body>
__global__ void __launch_bounds__(kBlock) visit_items(float* parts, const Body body) {
  static_assert(kItemsPerPart == kWarp);
  const Canvas& canvas = body.in.canvas;
  const unsigned warp = thread_index() / kWarp, warps = ceil_div(canvas.count, kWarp);
  const int picture = warp / warps, first = (warp - picture * warps) * kWarp;
  if (picture >= canvas.pictures) return;
  Camera<float> grad = {};
  if (first + lane_index() < canvas.count) {
    body(body.in.cameras.template at<float>(picture), picture * canvas.count + first + lane_index(), grad);
  }
  if (!parts) return;
  float* part = camera_part(parts, canvas, picture, first);
  grad.each([&](float value, int place) {
    const float total = warp_total(value);
    if (lane_index() == 0) part[place] = total;
  });
}

class CudaDriver {
 public:
  using Real = float;
  using Sorting = SortingWith<CudaSort>;

  CudaDriver(const Device& device, const Canvas& canvas, const Filing& filing)
      : stream_(device), canvas_(canvas), filing_(filing) {}

  template <class Project>
  void file(const Sorting& sorting, const Project& project) const {
    const CudaSort& sort = sorting.sort;
    sort.clear(stream_);
    stream_.launch(project_items<Project>, lesser(canvas_.items(), kCountingThreads), filing_, project,
                   sorting.boxes, sort.input().keys, sort.digits, sort.ledger);
    sort.run(stream_, true);
    stream_.launch(finish_filing, int64_t(filing_.grid.keys()) + canvas_.items(), filing_, sorting.boxes,
                   sorting.sorted_keys, &sort.ledger->kept);
  }

  template <class Pass>
  void draw(const Pass& pass) const {
    const Tiling patches = {canvas_.width, canvas_.height, kPatchWidth, kPatchHeight};
    stream_.launch_blocks(draw_patches<Pass>, ceil_div(int64_t(canvas_.pictures) * patches.count(), kDrawWarps),
                          kDrawWarps * kWarp, filing_, canvas_, pass);
  }

  template <class Body>
  void each_stamp(const Body& body) const {
    stream_.launch(visit_pixels<Body>, canvas_.pixels(), canvas_, body);
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    stream_.launch_blocks(gather_items<Pass>, blocks_for_teams(canvas_.items(), kBlock), kBlock, filing_, canvas_,
                          pass);
  }

  template <class Body>
  void each_item(float* parts, const Body& body) const {
    stream_.launch(visit_items<Body>, int64_t(canvas_.pictures) * ceil_div(canvas_.count, kWarp) * kWarp, parts,
                   body);
  }

 private:
  Stream stream_;
  Canvas canvas_;
  Filing filing_;
};

}  // namespace rk::surfaces
