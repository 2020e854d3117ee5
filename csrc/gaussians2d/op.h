// The rasteriser of 2D Gaussians, which are summed in the image plane (they are not the surfels of 2DGS): its
// inputs, and how both devices load a Gaussian and store its gradient.
#pragma once

#include "core/loose_grid.h"
#include "gaussians2d/math.h"

namespace rk::gaussians2d {

// The pixels that a Gaussian may touch. The ellipse's centre is measured from the box's top-left pixel, so it
// keeps its precision far from the image's origin.
struct Footprint {
  PixelBox box;
  Ellipse ellipse;
};

struct Gradients {
  float *means, *shapes, *colors;
};

// The forward pass saves the Gaussians in its sorted order, largest first, for the backward pass. The CPU
// saves their indices, and the GPU their footprints too. These are the 32-bit words for each, and
// kOrderExtras more follow.
constexpr int kSavedWordsCpu = 1, kSavedWordsCuda = 10, kOrderExtras = 2;

struct Inputs {
  const float* means;   // (images, count, 2)
  const float* shapes;  // (images, count, 3)
  const float* colors;  // (images, count, channels)
  int images, count, channels, width, height;
  float cutoff;    // in sigmas
  bool sigma_rho;  // GSASR's form: corner pixels' centres at ±1. Otherwise Cholesky factors, in pixels.
  double window;   // half the side of the square that clips a Gaussian, in the units of `means`

  RK_HD int primitives() const { return images * count; }
  RK_HD int64_t pixels() const { return int64_t(width) * height; }
  RK_HD const float* color(int n) const { return colors + int64_t(n) * channels; }

  // The footprint of Gaussian `n`. Its box is empty if the Gaussian is out of view, degenerate or not finite.
  RK_HD Footprint footprint(int n) const {
    const float* mean = means + 2 * int64_t(n);
    const Cholesky l = factor(n);
    const UvRotation rotation = uv_rotation(l);
    Ellipse e = ellipse_from_cholesky(l, rotation);
    const bool valid = is_finite(mean[0]) && is_finite(mean[1]) && is_finite(l.l11) &&
                       is_finite(rotation.sigma_y) && is_finite(e.a) && is_finite(e.b) && is_finite(e.c);
    if (!valid) return {PixelBox::none(), {0.f, 0.f, 1.f, 0.f, 1.f}};
    const double origin = sigma_rho ? 1.0 : -0.5;
    const double x = (mean[0] + origin) * unit_x(), y = (mean[1] + origin) * unit_y();
    const double half_width = vmin(double(cutoff) * std::fabs(l.l11), window * unit_x());
    const double half_height = vmin(double(cutoff) * rotation.sigma_y, window * unit_y());
    const Span columns = span_around(x, half_width, {0, width - 1});
    const Span rows = span_around(y, half_height, {0, height - 1});
    e.x = float(x - columns.first);
    e.y = float(y - rows.first);
    return {{columns.first, rows.first, columns.last, rows.last}, e};
  }

  RK_HD bool has_finite_color(int n) const {
    bool finite = true;
    for (int k = 0; k < channels; ++k) finite &= is_finite(color(n)[k]);
    return finite;
  }

  // The footprint, with an empty box if the colour is not finite.
  RK_HD Footprint visible_footprint(int n) const {
    Footprint visible = footprint(n);
    if (!has_finite_color(n)) visible.box = PixelBox::none();
    return visible;
  }

  // Writes the gradient that the sums over C channels give. Later groups of channels add to the first one's.
  template <int C>
  RK_HD void store_gradient(int n, bool visible, const float* sums, int first_channel,
                            const Gradients& to) const {
    ShapeGradient g = {};
    if (visible) g = ellipse_vjp(factor(n), sums);
    float shape[3] = {g.factor.l11, g.factor.l21, g.factor.l22};
    if (visible && sigma_rho) {
      const SigmaRho s = cholesky_vjp(sigma_rho_in_pixels(n), g.factor);
      shape[0] = s.sigma_x * unit_x(), shape[1] = s.sigma_y * unit_y(), shape[2] = s.rho;
    }
    const auto put = [&](float& slot, float value) { slot = first_channel ? slot + value : value; };
    put(to.means[2 * int64_t(n)], g.x * unit_x());
    put(to.means[2 * int64_t(n) + 1], g.y * unit_y());
    for (int k = 0; k < 3; ++k) put(to.shapes[3 * int64_t(n) + k], shape[k]);
    for (int k = 0; k < C; ++k) to.colors[int64_t(n) * channels + first_channel + k] = sums[kColor + k];
  }

 private:
  // Pixels in a unit of `means`.
  RK_HD float unit_x() const { return sigma_rho ? 0.5f * float(width - 1) : 1.f; }
  RK_HD float unit_y() const { return sigma_rho ? 0.5f * float(height - 1) : 1.f; }

  RK_HD SigmaRho sigma_rho_in_pixels(int n) const {
    const float* shape = shapes + 3 * int64_t(n);
    return {shape[0] * unit_x(), shape[1] * unit_y(), shape[2]};
  }
  RK_HD Cholesky factor(int n) const {
    const float* shape = shapes + 3 * int64_t(n);
    return sigma_rho ? cholesky_from_sigma_rho(sigma_rho_in_pixels(n))
                     : Cholesky{shape[0], shape[1], shape[2]};
  }
};

// The forward and backward rasterisers. Images are (images, height, width, channels).
template <class Backend>
struct Kernels {
  Device device;

  size_t forward_bytes(const Inputs& in) const;
  size_t backward_bytes(const Inputs& in) const;
  void forward(const Inputs& in, void* scratch, float* image, int* saved) const;
  void backward(const Inputs& in, void* scratch, const float* grad_image, const int* saved,
                const Gradients& out) const;
};

}  // namespace rk::gaussians2d
