// The Driver of op.h on the GPU. Forward, a warp owns a patch of pixels. Backward, a team owns an item.
#pragma once

#include "core/radix_sort.cuh"
#include "core/team.cuh"
#include "surfaces/filing.h"
#include "surfaces/op.h"
#include "surfaces/patch.cuh"
#include "surfaces/stamps.h"

namespace rk::surfaces {

constexpr int kDrawWarps = 2;

// On one multiprocessor. That leaves a thread 72 registers, unless the channels would take half of them.
template <class Pass>
constexpr int kLeastDrawBlocks = sizeof(typename Pass::Entry) < 32 * sizeof(float) ? 14 : 8;

// Enough to fill a GPU a few times over. Each strides over the items.
constexpr int kGatherBlocks = 2048;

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
static __global__ void finish_filing(Filing filing, const Box* boxes, const uint32_t* keys,
                                     const int* drawn) {
  const int64_t place = thread_index() - filing.grid.keys();
  if (place < 0) {
    filing.find_start(int(thread_index()), keys, *drawn);
  } else if (place < *drawn) {
    filing.boxes[place] = boxes[filing.order[place]];
  }
}

// The patches are offered twice, and the crowded ones are drawn the first time: one that began last would
// hold up the whole picture. A small item is a candidate of 18 patches, and a crowded patch has 1.7 times its
// share.
constexpr int64_t kCrowd = 30;

template <class Pass>
__global__ void __launch_bounds__(kDrawWarps* kWarp, kLeastDrawBlocks<Pass>)
    draw_patches(const __grid_constant__ Filing filing, Canvas canvas, const Pass pass) {
  __shared__ PatchDesk<Pass> desks[kDrawWarps];
  const Tiling patches = {canvas.width, canvas.height, kPatchWidth, kPatchHeight};
  const int warp = threadIdx.x / kWarp, task = blockIdx.x * kDrawWarps + warp,
            picture = task / patches.count();
  if (picture >= canvas.pictures) return;
  const Box patch = patches.tile(task % patches.count());
  const Candidates candidates(filing.grid, filing.starts, picture, patch);
  const bool crowded =
      int64_t(candidates.size()) * canvas.pictures * patches.count() > kCrowd * filing.drawn();
  if (crowded != (blockIdx.y == 0)) return;
  const auto stamp = Stamp<float>::at(canvas, picture, patch.left + lane_index() % kPatchWidth,
                                      patch.top + lane_index() / kPatchWidth);
  const bool inside = stamp.left <= patch.right && stamp.top <= patch.bottom;

  typename Pass::State state;
  pass.start(state, stamp);
  do {
    desks[warp].add_all(filing, candidates, patch, pass, state);
  } while (__any_sync(kAllLanes, inside && pass.again(state, stamp)));
  if (inside) pass.finish(state, stamp);
}

template <class Body>
__global__ void __launch_bounds__(kBlock, 3) visit_pixels(Canvas canvas, const Body body) {
  const int64_t row = thread_index() / canvas.width;
  if (row >= int64_t(canvas.pictures) * canvas.height) return;
  body(Stamp<float>::at(canvas, int(row / canvas.height), int(thread_index() % canvas.width),
                        int(row % canvas.height)));
}

// The team's threads take the box's pixels in turn, as if its rows were one.
template <class Team, class Visit>
__device__ void for_each_pixel(Team team, const Canvas& canvas, int picture, const Box& box, Visit visit) {
  const int width = box.width();
  const auto rows_in = [&](int pixels) { return int((pixels + .5f) / width); };  // exact for so few
  const int down = rows_in(team.size()), across = team.size() - down * width, row = rows_in(team.rank());
  const int step = down * canvas.width + across, wrap = canvas.width - width;
  auto stamp = Stamp<float>::at(canvas, picture, box.left + team.rank() - row * width, box.top + row);
  while (stamp.top <= box.bottom) {
    visit(stamp);
    const bool wraps = stamp.left + across > box.right;
    stamp.left += wraps ? across - width : across, stamp.top += down + wraps;
    stamp.index += unsigned(wraps ? step + wrap : step);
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
    const int item = place < 0 ? 0 : filing.order[place];
    if (place >= 0) {
      const auto entry = pass.entry(item);
      for_each_pixel(team, canvas, canvas.picture_of(item), Box(filing.boxes[place]),
                     [&](const Stamp<float>& stamp) { pass.add(entry, stamp, sums); });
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
    const int blocks = ceil_div(int64_t(canvas_.pictures) * patches.count(), kDrawWarps);
    stream_.launch_blocks(draw_patches<Pass>, dim3(blocks, 2), kDrawWarps * kWarp, filing_, canvas_, pass);
  }

  template <class Body>
  void each_stamp(const Body& body) const {
    stream_.launch(visit_pixels<Body>, canvas_.pixels(), canvas_, body);
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    stream_.launch_blocks(gather_items<Pass>, lesser(canvas_.items(), kGatherBlocks), kBlock, filing_,
                          canvas_, pass);
  }

  template <class Body>
  void each_item(float* parts, const Body& body) const {
    stream_.launch(visit_items<Body>, int64_t(canvas_.pictures) * ceil_div(canvas_.count, kWarp) * kWarp,
                   parts, body);
  }

 private:
  Stream stream_;
  Canvas canvas_;
  Filing filing_;
};

}  // namespace rk::surfaces
