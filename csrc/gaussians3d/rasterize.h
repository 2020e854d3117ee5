// The tile rasteriser of 3D Gaussians: alpha-composites splats and their colours into images, front to back
// (gsplat: rasterize_to_pixels). The kernels are in rasterize_fwd_* and rasterize_bwd_*.
#pragma once

#include "core/tile_binning.h"
#include "gaussians3d/segments.h"
#include "gaussians3d/splat.h"

namespace rk::gaussians3d {

struct RasterizeInputs {
  TileGrid grid;
  const Splat* splats;
  const float* colors;
  const float* backgrounds;   // a colour for each image; may be null
  const float* depth_limits;  // for each pixel, the depth at which it stops; may be null
  int channels;
  int images_per_color_set;  // consecutive images that use the same colours
  bool raw_colors;           // whether some colours may not be finite; their splats are culled
  bool has_depth_keys;       // whether projection wrote them into the binning's workspace
  SegmentPool pool;          // which the forward pass fills for the backward pass

  // The offset from the index of one of the image's primitives to its row of `colors`.
  RK_HD int color_offset(int image) const { return (image / images_per_color_set - image) * grid.count; }
};

// The per-pixel state that the forward pass saves for the backward pass, as planes. `stop_index` is the
// encoded list index of the first entry past those that the pixel composited.
template <class Float>
struct PixelStates {
  static constexpr int kPlanes = 3;
  Float *transmittance, *stop_index, *depth;

  PixelStates(Float* planes, size_t pixels)
      : transmittance(planes), stop_index(planes + pixels), depth(planes + 2 * pixels) {}
};

struct RasterizeOutputs {
  float* color;
  float *alpha, *depth;  // either may be null
  PixelStates<float> states;
};

// The backward pass's arrays: the outputs' gradients, the saved state, and the inputs' gradients to write.
struct RasterizeGradients {
  const float *color, *alpha, *depth;  // any may be null
  PixelStates<const float> states;
  Splat* splats;
  float* colors;  // may be null
  // For each splat, the sums over its pixels of the absolute gradients of x and y. May be null.
  float* absgrad;
};

// Tile binning of splats; see binning.h. `count_intersections` fills the workspace, and returns the capacity
// that the lists need. `bin` then writes the lists.
template <class Backend>
struct TileBinner {
  Device device;

  size_t count_bytes(const RasterizeInputs& in) const;
  int64_t count_intersections(const RasterizeInputs& in, void* workspace) const;
  size_t scratch_bytes(const RasterizeInputs& in, int num_isects) const;
  void bin(const RasterizeInputs& in, void* workspace, void* scratch, const TileLists& lists) const;
  void bin_with_capacity(const RasterizeInputs& in, void* workspace, void* scratch, const TileLists& lists,
                         const OverflowStatus& overflow) const;
};

template <class Backend>
struct Rasterizer {
  Device device;

  void forward(const RasterizeInputs& in, const TileLists& lists, const RasterizeOutputs& out) const;
  size_t backward_bytes(const RasterizeInputs& in, int num_isects) const;
  void backward(const RasterizeInputs& in, void* scratch, const TileLists& lists,
                const RasterizeGradients& grad) const;
};

}  // namespace rk::gaussians3d
