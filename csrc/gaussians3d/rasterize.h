// Blending: from splats and their colours to pictures, front to back.
#pragma once

#include "core/tile_binning.h"
#include "gaussians3d/splat.h"

namespace rk::gaussians3d {

struct BlendInputs {
  TileGrid grid;
  const Splat* splats;
  const float* colors;
  const float* backgrounds;  // a colour for each picture; may be null
  const float* limits;       // for each pixel, the depth at which it stops; may be null
  int channels;
  int sharing;      // how many pictures in a row share one set of colours
  bool raw_colors;  // whether some may not be finite

  // Adding this to an item of the picture gives its row of `colors`.
  RK_HD int color_shift(int picture) const { return (picture / sharing - picture) * grid.count; }
};

// What the backward pass starts from, as planes.
template <class Float>
struct PixelStates {
  static constexpr int kPlanes = 3;
  Float *transmittance, *stop, *depth;

  PixelStates(Float* planes, size_t pixels)
      : transmittance(planes), stop(planes + pixels), depth(planes + 2 * pixels) {}
};

struct Blended {
  float *color, *alpha, *depth;
  PixelStates<float> states;
};

struct BlendGradients {
  const float *color, *alpha, *depth;  // any may be null
  PixelStates<const float> states;
  Splat* splats;
  float* colors;  // may be null
  // For each splat, the sums of the magnitudes of the pixels' gradients of x and y. It may be null.
  float* pulls;
};

// `survey` fills the workspace, and returns the capacity that the lists need. `list` goes on from there.
template <class On>
struct Lister {
  Device device;

  size_t survey_bytes(const BlendInputs& in) const;
  int64_t survey(const BlendInputs& in, void* workspace) const;
  size_t scratch_bytes(const BlendInputs& in, int pairs) const;
  void list(const BlendInputs& in, void* workspace, void* scratch, const TileLists& lists) const;
  void list_within(const BlendInputs& in, void* workspace, void* scratch, const TileLists& lists,
                   const Demand& demand) const;
};

template <class On>
struct Blender {
  Device device;

  void forward(const BlendInputs& in, const TileLists& lists, const Blended& out) const;
  size_t backward_bytes(const BlendInputs& in, int pairs) const;
  void backward(const BlendInputs& in, void* scratch, const TileLists& lists,
                const BlendGradients& grad) const;
};

}  // namespace rk::gaussians3d
