// Projection: from Gaussians in the world to a splat and a colour in each image.
#pragma once

#include "adam/math.h"
#include "core/camera.h"
#include "gaussians3d/sh.h"
#include "gaussians3d/splat.h"

namespace rk::gaussians3d {

// A row for each Gaussian of each scene. Gradients have the same form, and are null where not wanted.
template <class Float>
struct GaussianArrays {
  Float *means, *quats;
  Float* scales;  // without quats, the six numbers of the covariance's upper triangle
  Float* opacities;
  Float* bases;  // the colour that the harmonics are added to; null for mid grey
  Float* harmonics;
};

// Each scene is seen in `views` images, each of which has a camera.
struct ProjectInputs {
  GaussianArrays<const float> arrays;
  Cameras cameras;
  int scenes, views, count;
  bool shaded;  // whether there are harmonics to turn into colours
  Bands bands;
  bool antialiased;
  float near, far;
  float blur;         // a variance, in square pixels
  float radius_clip;  // splats with no larger radius are culled

  RK_HD int images() const { return scenes * views; }
  RK_HD Float3 base(size_t row) const {
    return arrays.bases ? load3(arrays.bases + 3 * row) : Float3{.5f, .5f, .5f};
  }
};

// A row for each Gaussian in each image.
struct Projected {
  Splat* splats;
  float* colors;  // if shaded
  // The extras, which are all null or none:
  float* centers;  // x and y again
  int* radii;
  float* conics;  // xx, xy and yy of the inverse covariance
};

struct ProjectGradients {
  const Splat* splats;
  const float* colors;   // may be null
  const float* centers;  // unless null, these stand in for the splats' x and y
  GaussianArrays<float> arrays;
  float* cameras;  // (images, parts, Camera::kSize), zero on entry, for the caller to sum; may be null
  // For one image on the GPU: the harmonics take this step, and their gradient is not written.
  adam::FieldStep harmonics_step;

  RK_HD Splat splat(size_t item) const {
    Splat grad = splats[item];
    if (centers) grad.x = centers[2 * item], grad.y = centers[2 * item + 1];
    return grad;
  }
  RK_HD Float3 color(size_t item) const { return colors ? load3(colors + 3 * item) : Float3{}; }
};

template <class Backend>
struct Projector {
  Device device;

  int camera_parts(const ProjectInputs& in) const;
  void forward(const ProjectInputs& in, const Projected& out) const;
  void backward(const ProjectInputs& in, const ProjectGradients& grad) const;
};

}  // namespace rk::gaussians3d
