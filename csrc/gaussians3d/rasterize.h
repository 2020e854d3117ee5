// Blending: from splats and their colours to images, front to back.
#pragma once

#include "core/tile_binning.h"
#include "gaussians3d/splat.h"

namespace rk::gaussians3d {

struct RasterizeInputs {
  TileGrid grid;
  const Splat* splats;
  const float* colors;
  const float* backgrounds;  // a colour for each image; may be null
  const float* limits;       // for each pixel, the depth at which it stops; may be null
  int channels;
  int sharing;      // how many images in a row share one set of colours
  bool raw_colors;  // whether some may not be finite

  // Adding this to an item of the image gives its row of `colors`.
  RK_HD int color_shift(int image) const { return (image / sharing - image) * grid.count; }
};

// What the backward pass starts from, as planes.
template <class Float>
struct PixelStates {
  static constexpr int kPlanes = 3;
  Float *transmittance, *stop, *depth;

  PixelStates(Float* planes, size_t pixels)
      : transmittance(planes), stop(planes + pixels), depth(planes + 2 * pixels) {}
};

struct RasterizeOutputs {
  float *color, *alpha, *depth;
  PixelStates<float> states;
};

struct RasterizeGradients {
  const float *color, *alpha, *depth;  // any may be null
  PixelStates<const float> states;
  Splat* splats;
  float* colors;  // may be null
  // For each splat, the sums of the magnitudes of the pixels' gradients of x and y. It may be null.
  float* pulls;
};

// `count_intersections` fills the workspace, and returns the capacity that the lists need. `bin` goes on from
// there.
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
