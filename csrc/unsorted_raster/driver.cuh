// The Driver of op.h on the GPU. Forward, a warp owns a patch of pixels. Backward, a team owns an item.
#pragma once

#include "core/radix_sort.cuh"
#include "unsorted_raster/gather.cuh"
#include "unsorted_raster/rasterize.cuh"

namespace rk::unsorted_raster {

template <class Project>
__global__ void __launch_bounds__(kBlockSize)
    project_items(const __grid_constant__ Filing filing, const Project project, PixelBox* boxes,
                  uint32_t* keys, RadixDigits digits, LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  const ImageBatchShape& dims = project.in.dims;
  for (int64_t item = thread_index(); item < dims.primitives(); item += gridDim.x * kBlockSize) {
    const int image = dims.image_index(int(item));
    const PixelBox box = boxes[item] = project(project.in.cameras.template at<float>(image), int(item));
    const uint32_t key = keys[item] = filing.key(image, box);
    histogram.add(digits, key);
  }
  histogram.flush(lookback);
}

// A thread for each cell, and then one for each item.
static __global__ void finish_filing(Filing filing, const PixelBox* boxes, const uint32_t* keys,
                                     const int* drawn) {
  const int64_t place = thread_index() - filing.grid.keys();
  if (place < 0) {
    filing.find_start(int(thread_index()), keys, *drawn);
  } else if (place < *drawn) {
    filing.boxes[place] = boxes[filing.order[place]];
  }
}

template <class Body>
__global__ void __launch_bounds__(kBlockSize, 3) visit_pixels(ImageBatchShape dims, const Body body) {
  const int64_t row = thread_index() / dims.width;
  if (row >= int64_t(dims.images) * dims.height) return;
  body(Stamp<float>::at(dims, int(row / dims.height), int(thread_index() % dims.width),
                        int(row % dims.height)));
}

// A warp for each part of a camera's gradient.
template <class Body>
__global__ void __launch_bounds__(kBlockSize) visit_items(float* parts, const Body body) {
  static_assert(kItemsPerPart == kWarpSize);
  const ImageBatchShape& dims = body.in.dims;
  const unsigned warp = thread_index() / kWarpSize, warps = ceil_div(dims.count, kWarpSize);
  const int image = warp / warps, first = (warp - image * warps) * kWarpSize;
  if (image >= dims.images) return;
  Camera<float> grad = {};
  if (first + lane_id() < dims.count) {
    body(body.in.cameras.template at<float>(image), image * dims.count + first + lane_id(), grad);
  }
  if (!parts) return;
  float* part = camera_part(parts, dims, image, first);
  grad.for_each([&](float value, int place) {
    const float total = warp_sum(value);
    if (lane_id() == 0) part[place] = total;
  });
}

class CudaDriver {
 public:
  using Real = float;
  using Sorting = SortingWith<CudaRadixSort>;

  struct Scratch {
    OverloadedPatches overloaded_patches;
    Giants giants;

    Scratch(Arena& arena, const ImageBatchShape& dims)
        : overloaded_patches(arena, dims.images * patches_of(dims).count()), giants(arena, dims) {}
  };

  CudaDriver(const Device& device, const ImageBatchShape& dims, const Filing& filing, const Scratch& scratch)
      : stream_(device),
        dims_(dims),
        filing_(filing),
        overloaded_patches_(scratch.overloaded_patches),
        giants_(scratch.giants) {}

  template <class Project>
  void file(const Sorting& sorting, const Project& project) const {
    const CudaRadixSort& sort = sorting.sort;
    sort.clear(stream_);
    stream_.launch(project_items<Project>, vmin(dims_.primitives(), kHistogramThreads), filing_, project,
                   sorting.boxes, sort.input().keys, sort.digits, sort.lookback);
    sort.run(stream_, true);
    stream_.launch(finish_filing, int64_t(filing_.grid.keys()) + dims_.primitives(), filing_, sorting.boxes,
                   sorting.sorted_keys, &sort.lookback->num_kept);
  }

  template <class Pass>
  void draw(const Pass& pass) const {
    const int blocks = ceil_div(int64_t(dims_.images) * patches_of(dims_).count(), kDrawWarps);
    stream_.launch_blocks(draw_patches<Pass>, dim3(blocks, 2), kDrawWarps * kWarpSize, filing_, dims_,
                          overloaded_patches_, pass);
    stream_.launch_blocks(render_overloaded_patches<Pass>, overloaded_patches_.blocks(dims_.count),
                          kOverloadedPatchWarps<Pass> * kWarpSize, filing_, dims_, overloaded_patches_, pass);
  }

  template <class Body>
  void each_stamp(const Body& body) const {
    stream_.launch(visit_pixels<Body>, dims_.pixels(), dims_, body);
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    if (Giants::fit_in(dims_) && dims_.primitives())
      stream_.launch_blocks(gather_bands<Pass>, kBandBlocks, kBlockSize, filing_, dims_, giants_, pass);
    stream_.launch_blocks(gather_items<Pass>, vmin(dims_.primitives(), kGatherBlocks), kBlockSize, filing_,
                          dims_, giants_, pass);
  }

  template <class Body>
  void each_item(float* parts, const Body& body) const {
    stream_.launch(visit_items<Body>, int64_t(dims_.images) * ceil_div(dims_.count, kWarpSize) * kWarpSize,
                   parts, body);
  }

 private:
  Stream stream_;
  ImageBatchShape dims_;
  Filing filing_;
  OverloadedPatches overloaded_patches_;
  Giants giants_;
};

}  // namespace rk::unsorted_raster
