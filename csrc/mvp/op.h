// The arguments of the MVP op. Boxes are numbered through the batch of scenes, and rays through the images.
#pragma once

#include "core/camera.h"
#include "core/tile_binning.h"
#include "gaussians3d/splat.h"

namespace rk::mvp {

// A walk of the tree keeps a stack of fixed size.
constexpr int kMaxBoxes = 1 << 24;
// Two counts of steps add up within an int. Long before this, float32 cannot tell one sample from the next.
constexpr int kMaxSteps = 1'000'000'000;
// The camera's gradient is left in parts, each of this many rays.
constexpr int kRaysPerPart = 32;

RK_HD int parts_per_camera(const ImageBatchShape& dims) {
  return ceil_div(int64_t(dims.width) * dims.height, kRaysPerPart);
}

constexpr int kTemplateChannels = 4, kWarpChannels = 3;

// The most steps that may lie between two samples of a box.
constexpr int kMaxStride = 256;

// The grids of a run of boxes, which lie end to end from the voxel `first`. x is along their last axis.
struct alignas(16) GridShape {
  int first, depth, height, width;
};

// All the boxes' grids. They have fewer than 2^31 voxels together.
struct Voxels {
  const float* values;
  size_t count;
  GridShape grid;  // of every box, unless they have layouts
};

// What a box has in common with the rest of its object, in a scene whose objects differ in it.
struct alignas(16) BoxLayout {
  GridShape templates, warps;  // a box with no warp has a width of 0 there
  float fade_scale, fade_exponent;
  int stride;     // the steps from one of the box's samples to the next
  int first_box;  // the one whose grids begin at `first`
};

struct Boxes {
  int scenes, count;  // there is one scene for all the images, or one for each
  const float *positions, *rotations, *inverse_scales;
  Voxels templates;  // at a multiple of 16 bytes
  Voxels warps;      // may be null
  float fade_scale, fade_exponent;
  const BoxLayout* layouts;  // null, or one for each box of the only scene; they override the above

  RK_HD int total() const { return scenes * count; }
  size_t template_values() const { return templates.count * kTemplateChannels; }
  size_t warp_values() const { return warps.count * kWarpChannels; }
};

// Projected 3D Gaussians with their tile lists (core/tile_binning.h). They need cameras, and boxes with
// layouts.
struct TiledSplats {
  TileGrid grid;
  const gaussians3d::Splat* splats;  // null if there are none
  const float* colors;               // RGB, for each splat
  const int *starts, *ends, *items;
  const uint32_t* keys;
};

// The rays are given, or else `origins` is null and they are the cameras'.
struct Sight {
  ImageBatchShape dims;
  float step;
  const float *origins, *directions, *spans;
  Cameras cameras;
  float volume_radius;  // a camera's rays begin and end on the cube of this half-size, if it is finite
  float near, far;      // camera z
  const float* limits;  // null, or a further `far` for each pixel

  RK_HD int rays() const { return int(dims.pixels()); }
};

struct Inputs {
  Boxes boxes;
  Sight sight;
  TiledSplats splats;
  bool for_backward;
};

struct Outputs {
  float *color, *alpha, *depth;
};

// Any of them may be null.
struct Gradients {
  const float *color, *alpha, *depth;
  float *positions, *rotations, *inverse_scales;  // all three or none
  float *templates, *warps;                       // zero on entry
  float *origins, *directions, *spans;            // all three or none
  float* cameras;
  gaussians3d::Splat* splats;  // these two are zero on entry; cameras that see splats need them too
  float* splat_colors;

  RK_HD bool reach_rays() const { return origins || cameras; }
};

template <class Backend>
struct Kernels {
  Device device;

  void forward(const Inputs& in, OpMemory& memory, const Outputs& out) const;
  void backward(const Inputs& in, OpMemory& memory, const Gradients& grad) const;
};

}  // namespace rk::mvp
