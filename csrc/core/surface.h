// A rendered surface at one pixel: what 3D Gaussians resolve their planes to, and the surface loss reads.
#pragma once

#include "core/vec.h"

namespace rk {

// All zeros where nothing is rendered. Its gradient has the same form.
struct alignas(16) SurfacePixel {
  Float3 normal;  // in camera space, of unit length and facing the camera
  float depth;    // the camera z at which the pixel's ray meets the surface

  RK_HD void operator+=(const SurfacePixel& other) { normal += other.normal, depth += other.depth; }
};

// A vector's direction, with the VJP of normalising it. The zero vector stays zero.
struct Normalized {
  Float3 unit;
  float inv_length;

  RK_HD explicit Normalized(const Float3& vector) {
    constexpr float kMinSquare = 1e-36f;
    inv_length = 1.f / vsqrt(vmax(dot(vector, vector), kMinSquare)), unit = vector * inv_length;
  }

  RK_HD Float3 vjp(const Float3& grad) const { return (grad - unit * dot(grad, unit)) * inv_length; }
};

}  // namespace rk
