// The CUDA Driver of op.h. Forward, a warp owns a patch of pixels. Backward, a thread group owns a primitive.
#pragma once

#include "core/radix_sort.cuh"
#include "unsorted_raster/gather.cuh"
#include "unsorted_raster/rasterize.cuh"

namespace rk::unsorted_raster {

// Projects each primitive, and writes its box and its sort key. Also builds the sort's digit histograms.
template <class Project>
__global__ void __launch_bounds__(kBlockSize)
    project_kernel(const __grid_constant__ GridIndex grid_index, const Project project, PixelBox* boxes,
                   uint32_t* keys, RadixDigits digits, LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  const ImageBatchShape& dims = project.in.dims;
  for (int64_t primitive = thread_index(); primitive < dims.primitives();
       primitive += gridDim.x * kBlockSize) {
    const int image = dims.image_index(int(primitive));
    const PixelBox box = boxes[primitive] =
        project(project.in.cameras.template at<float>(image), int(primitive));
    const uint32_t key = keys[primitive] = grid_index.key(image, box);
    histogram.add(digits, key);
  }
  histogram.flush(lookback);
}

// Finds the cells' offsets and reorders the boxes: a thread for each cell, and then one for each primitive.
static __global__ void finish_grid_index_kernel(GridIndex grid_index, const PixelBox* boxes,
                                                const uint32_t* keys, const int* num_visible) {
  const int64_t index = thread_index() - grid_index.grid.keys();
  if (index < 0) {
    grid_index.find_cell_start(int(thread_index()), keys, *num_visible);
  } else if (index < *num_visible) {
    grid_index.boxes[index] = boxes[grid_index.ids[index]];
  }
}

template <class Body>
__global__ void __launch_bounds__(kBlockSize, 3)
    for_each_pixel_kernel(ImageBatchShape dims, const Body body) {
  const int64_t row = thread_index() / dims.width;
  if (row >= int64_t(dims.images) * dims.height) return;
  body(PixelPacket<float>::at(dims, int(row / dims.height), int(thread_index() % dims.width),
                              int(row % dims.height)));
}

// Runs `body` on each primitive, with a warp for each partial sum of a camera's gradient.
template <class Body>
__global__ void __launch_bounds__(kBlockSize) for_each_primitive_kernel(float* partials, const Body body) {
  static_assert(kPrimitivesPerPartial == kWarpSize);
  const ImageBatchShape& dims = body.in.dims;
  const unsigned warp = thread_index() / kWarpSize, warps = ceil_div(dims.count, kWarpSize);
  const int image = warp / warps, first = (warp - image * warps) * kWarpSize;
  if (image >= dims.images) return;
  Camera<float> grad = {};
  if (first + lane_id() < dims.count) {
    body(body.in.cameras.template at<float>(image), image * dims.count + first + lane_id(), grad);
  }
  if (!partials) return;
  float* partial = camera_grad_partial(partials, dims, image, first);
  grad.for_each([&](float value, int k) {
    const float total = warp_sum(value);
    if (lane_id() == 0) partial[k] = total;
  });
}

class CudaDriver {
 public:
  using Real = float;
  using BinningScratch = SortBuffers<CudaRadixSort>;

  struct Scratch {
    OverloadedPatches overloaded_patches;
    OversizedPrimitives oversized;

    Scratch(Arena& arena, const ImageBatchShape& dims)
        : overloaded_patches(arena, dims.images * patch_tiling(dims).count()), oversized(arena, dims) {}
  };

  CudaDriver(const Device& device, const ImageBatchShape& dims, const GridIndex& grid_index,
             const Scratch& scratch)
      : stream_(device),
        dims_(dims),
        grid_index_(grid_index),
        overloaded_patches_(scratch.overloaded_patches),
        oversized_(scratch.oversized) {}

  template <class Project>
  void bin(const BinningScratch& binning, const Project& project) const {
    const CudaRadixSort& sort = binning.sort;
    sort.clear(stream_);
    stream_.launch(project_kernel<Project>, vmin(dims_.primitives(), kHistogramThreads), grid_index_, project,
                   binning.boxes, sort.input().keys, sort.digits, sort.lookback);
    sort.run(stream_, true);
    stream_.launch(finish_grid_index_kernel, int64_t(grid_index_.grid.keys()) + dims_.primitives(),
                   grid_index_, binning.boxes, binning.sorted_keys, &sort.lookback->num_kept);
  }

  template <class Pass>
  void rasterize(const Pass& pass) const {
    const int blocks = ceil_div(int64_t(dims_.images) * patch_tiling(dims_).count(), kRasterizeWarps);
    stream_.launch_blocks(rasterize_patches_kernel<Pass>, dim3(blocks, 2), kRasterizeWarps * kWarpSize,
                          grid_index_, dims_, overloaded_patches_, pass);
    stream_.launch_blocks(rasterize_overloaded_patches_kernel<Pass>, overloaded_patches_.blocks(dims_.count),
                          kOverloadedPatchWarps<Pass> * kWarpSize, grid_index_, dims_, overloaded_patches_,
                          pass);
  }

  template <class Body>
  void for_each_packet(const Body& body) const {
    stream_.launch(for_each_pixel_kernel<Body>, dims_.pixels(), dims_, body);
  }

  template <class Pass>
  void gather(const Pass& pass) const {
    if (OversizedPrimitives::can_occur(dims_) && dims_.primitives())
      stream_.launch_blocks(gather_bands_kernel<Pass>, kBandBlocks, kBlockSize, grid_index_, dims_,
                            oversized_, pass);
    stream_.launch_blocks(gather_kernel<Pass>, vmin(dims_.primitives(), kGatherBlocks), kBlockSize,
                          grid_index_, dims_, oversized_, pass);
  }

  template <class Body>
  void for_each_primitive(float* partials, const Body& body) const {
    stream_.launch(for_each_primitive_kernel<Body>,
                   int64_t(dims_.images) * ceil_div(dims_.count, kWarpSize) * kWarpSize, partials, body);
  }

 private:
  Stream stream_;
  ImageBatchShape dims_;
  GridIndex grid_index_;
  OverloadedPatches overloaded_patches_;
  OversizedPrimitives oversized_;
};

}  // namespace rk::unsorted_raster
