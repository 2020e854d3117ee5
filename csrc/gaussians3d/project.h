// Projection: from 3D Gaussians to a splat and a colour in each image (gsplat: fully_fused_projection, with
// spherical_harmonics fused in). The maths is in project_math.h and sh.h.
#pragma once

#include "adam/math.h"
#include "core/camera.h"
#include "core/half.h"
#include "core/tile_binning.h"
#include "gaussians3d/exposure.h"
#include "gaussians3d/sh.h"
#include "gaussians3d/splat.h"

namespace rk::gaussians3d {

// The parameters, with a row for each Gaussian of each scene. Gradients have the same form, and are null
// where not needed.
template <class Float>
struct GaussianArrays {
  Float *means, *quats;
  Float* scales;  // without quats, the six numbers of the covariance's upper triangle
  Float* opacities;
  Float* base_colors;  // the colour that the SH terms are added to; null for mid grey
  Float* sh;           // as an input, it really has the type `ProjectInputs::sh_type`
};

// The Gaussians, cameras and options. Each scene is seen in `views` images, each of which has a camera.
struct ProjectInputs {
  GaussianArrays<const float> arrays;
  Cameras cameras;
  int scenes, views, count;
  bool has_sh;  // whether there is SH to evaluate into colours
  ShLayout sh_layout;
  StorageType sh_type;
  bool antialiased;
  float near, far;
  float blur;                // a variance, in square pixels (gsplat: eps2d)
  float radius_clip;         // splats with no larger radius are culled
  const Exposure* exposure;  // of the colours from SH; may be null

  RK_HD int images() const { return scenes * views; }
  TileGrid grid() const { return {{images(), count, cameras.width, cameras.height}}; }
  RK_HD Float3 exposed(const Float3& color) const { return exposure ? exposure->apply(color) : color; }
  RK_HD Float3 exposed_vjp(const Float3& grad) const { return exposure ? exposure->color_vjp(grad) : grad; }
  RK_HD Float3 base_color(size_t row) const {
    return arrays.base_colors ? load3(arrays.base_colors + 3 * row) : Float3{.5f, .5f, .5f};
  }
};

// The results, with a row for each Gaussian in each image.
struct ProjectOutputs {
  Splat* splats;
  float* colors;  // only with SH
  // The extras, for gsplat's `meta`, are all null or none:
  float* means2d;  // a copy of the splats' x and y
  int* radii;
  float* conics;  // xx, xy and yy of the inverse covariance
  // Optional, on CUDA: the workspace of tile binning, to get the splats' depth keys. Binning then reads only
  // the visible splats, so if nothing else reads them either, `skips_culled` leaves the others unwritten.
  void* binning_workspace;
  bool skips_culled;
};

// The backward pass's arrays: the outputs' gradients, and the inputs' gradients to write.
struct ProjectGradients {
  const Splat* splats;
  const float* colors;   // may be null
  const float* means2d;  // unless null, these replace the gradients of the splats' x and y
  GaussianArrays<float> arrays;
  float* cameras;  // (images, partials, Camera::kSize), zero on entry, for the caller to sum; may be null
  // Optional fused Adam step, for one image: it is applied to the SH, whose gradient is not
  // written.
  adam::GroupStep sh_step;

  RK_HD Splat splat(size_t primitive) const {
    Splat grad = splats[primitive];
    if (means2d) grad.x = means2d[2 * primitive], grad.y = means2d[2 * primitive + 1];
    return grad;
  }
  RK_HD Float3 color(size_t primitive) const { return colors ? load3(colors + 3 * primitive) : Float3{}; }
};

template <class Backend>
struct Projector {
  Device device;

  int num_camera_partials(const ProjectInputs& in) const;
  void forward(const ProjectInputs& in, const ProjectOutputs& out) const;
  void backward(const ProjectInputs& in, const ProjectGradients& grad) const;
};

}  // namespace rk::gaussians3d
