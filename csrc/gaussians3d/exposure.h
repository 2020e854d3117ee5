// A photo's exposure and white balance in the fused step: an affine map of each colour channel, which
// projection applies to the splats' colours. Compositing is linear, so that equals mapping the image.
//
// Each training view has a row of parameters. A view's map is its row less the mean of all the rows, so the
// Gaussians' own colours are those of the mean exposure.
#pragma once

#include "core/runner.h"
#include "core/vec.h"

namespace rk::gaussians3d {

struct Exposure {
  Float3 gain, offset;

  RK_HD Float3 apply(const Float3& color) const { return color * gain + offset; }
  RK_HD Float3 color_vjp(const Float3& grad) const { return grad * gain; }
};

// A row of parameters is three log gains and three offsets.
constexpr int kExposureSize = sizeof(Exposure) / sizeof(float);

// The parameters of all the views, and which view a step sees.
struct ExposureTable {
  const float* rows;  // null if exposure is not trained
  float* grad_rows;
  int views, view;
};

template <class Backend>
struct ExposureKernels {
  Device device;

  void forward(const ExposureTable& table, Exposure* exposure) const;
  // Overwrites `grad_rows`, from the splats' mapped colours and their gradient. `partials` is scratch for
  // kMaxPartials rows.
  void backward(const ExposureTable& table, const Exposure* exposure, const float* colors,
                const float* grad_colors, int count, float* partials) const;
};

}  // namespace rk::gaussians3d
