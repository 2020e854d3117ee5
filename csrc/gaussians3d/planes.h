// Normals and unbiased depth of 3D Gaussians in the fused training step, after PGSR (Chen et al., 2024).
//
// Each Gaussian has a plane, which a second pass of the rasteriser blends. A pixel's surface is where its ray
// meets the blended plane. renderkit/ops/planes.py has the same maths for autograd, and derives it.
#pragma once

#include "core/runner.h"
#include "core/surface.h"
#include "gaussians3d/project.h"

namespace rk::gaussians3d {

// A splat's or a pixel's plane in camera space: normal · p + distance = 0.
struct alignas(16) Plane {
  Float3 normal;
  float distance;
};

constexpr int kPlaneChannels = sizeof(Plane) / sizeof(float);

struct PlaneInputs {
  GaussianArrays<const float> arrays;
  Cameras cameras;  // one, whose view matrix is a similarity
  int count;
  const Splat* splats;
};

// The pass's arrays. `resolve_bwd` replaces `blended` and `depth` with their gradients.
struct PlaneBuffers {
  Plane *planes, *grad_planes, *blended;
  Splat* grad_splats;
  float *depth_limits, *alpha, *depth;
  SurfacePixel *surface, *grad_surface;

  PlaneBuffers() = default;

  PlaneBuffers(Arena& arena, size_t count, size_t pixels)
      : planes(arena.allocate<Plane>(count)),
        grad_planes(arena.allocate<Plane>(count)),
        blended(arena.allocate<Plane>(pixels)),
        grad_splats(arena.allocate<Splat>(count)),
        depth_limits(arena.allocate<float>(pixels)),
        alpha(arena.allocate<float>(pixels)),
        depth(arena.allocate<float>(pixels)),
        surface(arena.allocate<SurfacePixel>(pixels)),
        grad_surface(arena.allocate<SurfacePixel>(pixels)) {}
};

// In the order in which a step runs them.
template <class Backend>
struct PlaneKernels {
  Device device;

  // Writes the visible splats' `planes`, and turns the expected depths in `depth_limits` into limits.
  void prepare(const PlaneInputs& in, const PlaneBuffers& buffers) const;
  // Writes the `surface`.
  void resolve(const PlaneInputs& in, const PlaneBuffers& buffers) const;
  void resolve_bwd(const PlaneInputs& in, const PlaneBuffers& buffers) const;
  // Adds the pass's gradients of the splats to those of the colours' pass.
  void add_grad_splats(const PlaneInputs& in, const PlaneBuffers& buffers, Splat* grad_splats) const;
  // Adds the planes' gradients to the Gaussians'.
  void planes_bwd(const PlaneInputs& in, const PlaneBuffers& buffers,
                  const GaussianArrays<float>& grads) const;
  // Adds the gradient of `weight` times the mean of the smallest scales.
  void flatness_bwd(const PlaneInputs& in, float weight, const GaussianArrays<float>& grads) const;
};

}  // namespace rk::gaussians3d
