// The arguments of the MVP op. Boxes are numbered through the batch of scenes, and rays through the pictures.
#pragma once

#include "core/camera.h"
#include "core/canvas.h"

namespace rk::mvp {

// A walk of the tree keeps a stack of fixed size.
constexpr int kMostBoxes = 1 << 24;
// Two counts of steps add up within an int. Long before this, float32 cannot tell one sample from the next.
constexpr int kMostSteps = 1'000'000'000;
// The camera's gradient is left in parts, each of this many rays.
constexpr int kRaysPerPart = 32;

RK_HD int parts_per_camera(const Canvas& canvas) {
  return ceil_div(int64_t(canvas.width) * canvas.height, kRaysPerPart);
}

constexpr int kTemplateChannels = 4, kWarpChannels = 3;

// A grid for each box, with x along its last axis. All the voxels together are fewer than 2^31.
struct Voxels {
  const float* values;
  int depth, height, width;

  RK_HD int per_box() const { return depth * height * width; }
};

struct Boxes {
  int scenes, count;  // there is one scene for all the pictures, or one for each
  const float *positions, *rotations, *inverse_scales;
  Voxels templates;  // at a multiple of 16 bytes
  Voxels warps;      // may be null
  float fade_scale, fade_exponent;

  RK_HD int total() const { return scenes * count; }
  size_t template_values() const { return size_t(total()) * templates.per_box() * kTemplateChannels; }
  size_t warp_values() const { return size_t(total()) * warps.per_box() * kWarpChannels; }
};

// The rays are given, or else `origins` is null and they are the cameras'.
struct Sight {
  Canvas canvas;
  float step;
  const float *origins, *directions, *spans;
  Cameras cameras;
  float volume_radius;  // a camera's rays begin and end on the cube of this half-size, if it is finite
  float near, far;      // camera z
  const float* limits;  // null, or a further `far` for each pixel

  RK_HD int rays() const { return int(canvas.pixels()); }
};

struct Inputs {
  Boxes boxes;
  Sight sight;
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

  RK_HD bool reach_rays() const { return origins || cameras; }
};

template <class On>
struct Kernels {
  Device device;

  void forward(const Inputs& in, Memory& memory, const Outputs& out) const;
  void backward(const Inputs& in, Memory& memory, const Gradients& grad) const;
};

}  // namespace rk::mvp
