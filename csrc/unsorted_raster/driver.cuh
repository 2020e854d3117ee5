// The Driver of op.h on the GPU. Forward, a warp owns a patch of pixels. Backward, a team owns an item.
#pragma once

#include "core/radix_sort.cuh"
#include "unsorted_raster/gather.cuh"
#include "unsorted_raster/rasterize.cuh"

namespace rk::unsorted_raster {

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

template <class Body>
__global__ void __launch_bounds__(kBlock, 3) visit_pixels(Canvas canvas, const Body body) {
  const int64_t row = thread_index() / canvas.width;
  if (row >= int64_t(canvas.pictures) * canvas.height) return;
  body(Stamp<float>::at(canvas, int(row / canvas.height), int(thread_index() % canvas.width),
                        int(row % canvas.height)));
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

  struct Scratch {
    Crowds crowds;
    Giants giants;

    Scratch(Arena& arena, const Canvas& canvas)
        : crowds(arena, canvas.pictures * patches_of(canvas).count()), giants(arena, canvas) {}
  };

  CudaDriver(const Device& device, const Canvas& canvas, const Filing& filing, const Scratch& scratch)
      : stream_(device), canvas_(canvas), filing_(filing), crowds_(scratch.crowds), giants_(scratch.giants) {}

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
    const int blocks = ceil_div(int64_t(canvas_.pictures) * patches_of(canvas_).count(), kDrawWarps);
    stream_.launch_blocks(draw_patches<Pass>, dim3(blocks, 2), kDrawWarps * kWarp, filing_, canvas_, crowds_,
                          pass);
    stream_.launch_blocks(draw_crowds<Pass>, crowds_.blocks(canvas_.count), kCrowdWarps<Pass> * kWarp,
                          filing_, canvas_, crowds_, pass);
  }

  template <class Body>
  void each_stamp(const Body& body) const {
    stream_.launch(visit_pixels<Body>, canvas_.pixels(), canvas_, body);
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    if (Giants::fit_in(canvas_) && canvas_.items())
      stream_.launch_blocks(gather_bands<Pass>, kBandBlocks, kBlock, filing_, canvas_, giants_, pass);
    stream_.launch_blocks(gather_items<Pass>, lesser(canvas_.items(), kGatherBlocks), kBlock, filing_,
                          canvas_, giants_, pass);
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
  Crowds crowds_;
  Giants giants_;
};

}  // namespace rk::unsorted_raster
