// The MVP op (Mixture of Volumetric Primitives, Lombardi et al., 2021): its inputs, outputs and entry points.
//
// A primitive is an oriented box with a payload: a template, which is a voxel grid of colour and density, and
// an optional warp field. Primitives are indexed across the batch of scenes, and rays across the images.
#pragma once

#include "core/camera.h"
#include "core/tile_binning.h"
#include "gaussians3d/splat.h"

namespace rk::mvp {

// BVH traversal uses a stack of fixed size, which bounds a scene's primitives.
constexpr int kMaxPrimitives = 1 << 24;
// The sum of two step counts fits an int. Long before this, float32 cannot tell one sample from the next.
constexpr int kMaxSteps = 1'000'000'000;
// A camera's gradient is written as partial sums, each over this many rays.
constexpr int kRaysPerPartial = 32;

RK_HD int partials_per_camera(const ImageBatchShape& dims) {
  return ceil_div(int64_t(dims.width) * dims.height, kRaysPerPartial);
}

constexpr int kTemplateChannels = 4, kWarpChannels = 3;

// The largest sampling stride: the steps between two samples of a primitive.
constexpr int kMaxStride = 256;

// The shape of consecutive primitives' voxel grids, packed from the voxel `first` on. x is the last axis.
struct alignas(16) GridShape {
  int first, depth, height, width;
};

// The voxel grids of all primitives, with fewer than 2^31 voxels in total.
struct Voxels {
  const float* values;
  size_t count;
  GridShape grid;  // of every primitive, unless they have layouts
};

// A primitive's grid shapes, fade and sampling stride, in a scene whose objects differ in those.
struct alignas(16) PrimitiveLayout {
  GridShape templates, warps;  // a primitive with no warp field has a width of 0 there
  float fade_scale, fade_exponent;
  int stride;           // the steps from one of the primitive's samples to the next
  int first_primitive;  // the primitive whose grids begin at `first`
};

// The volumetric primitives of a batch of scenes, `count` in each.
struct Primitives {
  int scenes, count;  // there is one scene for all the images, or one for each
  const float *positions, *rotations, *inverse_scales;
  Voxels templates;  // 16-byte aligned
  Voxels warps;      // may be null
  float fade_scale, fade_exponent;
  // Null, or one for each primitive of the only scene. They override the grid shapes and the fade above.
  const PrimitiveLayout* layouts;

  RK_HD int total() const { return scenes * count; }
  size_t template_values() const { return templates.count * kTemplateChannels; }
  size_t warp_values() const { return warps.count * kWarpChannels; }
};

// Projected 3D Gaussians with their tile lists (core/tile_binning.h). They need cameras and `layouts`.
struct TiledSplats {
  TileGrid grid;
  const gaussians3d::Splat* splats;  // null if there are none
  const float* colors;               // RGB, for each splat
  const int *starts, *ends, *ids;
  const uint32_t* keys;
};

// The rays to march: given explicitly or, if `origins` is null, generated from the cameras.
struct RaySource {
  ImageBatchShape dims;
  float step_size;
  const float *origins, *directions, *spans;
  Cameras cameras;
  float volume_radius;        // if finite, a camera's rays are clipped to the cube of this half-size
  float near, far;            // camera z
  const float* depth_limits;  // null, or an additional `far` for each pixel

  RK_HD int num_rays() const { return int(dims.pixels()); }
};

struct Inputs {
  Primitives primitives;
  RaySource ray_source;
  TiledSplats splats;
  bool for_backward;
};

struct Outputs {
  float *color, *alpha, *depth;
};

// The gradients of the outputs, which are read, and of the inputs, which are written. Any may be null.
struct Gradients {
  const float *color, *alpha, *depth;
  float *positions, *rotations, *inverse_scales;  // all three or none
  float *templates, *warps;                       // zero on entry
  float *origins, *directions, *spans;            // all three or none
  float* cameras;              // partial sums: (images, partials_per_camera, Camera::kSize)
  gaussians3d::Splat* splats;  // these two are zero on entry; cameras that see splats need them too
  float* splat_colors;

  RK_HD bool needs_ray_grads() const { return origins || cameras; }
};

template <class Backend>
struct Kernels {
  Device device;

  void forward(const Inputs& in, OpMemory& memory, const Outputs& out) const;
  void backward(const Inputs& in, OpMemory& memory, const Gradients& grad) const;
};

}  // namespace rk::mvp
