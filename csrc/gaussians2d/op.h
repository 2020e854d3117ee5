// The op's inputs, and how both devices read a Gaussian from them and write its gradient back.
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

// The forward pass keeps the Gaussians as it sorted them, largest first, for the backward pass. The CPU keeps
// their numbers, and the GPU their footprints too. These are the 32-bit words for each, and two more follow.
constexpr int kKeptOnCpu = 1, kKeptOnCuda = 10, kOrderExtras = 2;

struct Inputs {
  const float* means;   // (images, count, 2)
  const float* shapes;  // (images, count, 3)
  const float* colors;  // (images, count, channels)
  int images, count, channels, width, height;
  float cutoff;    // in sigmas
  bool sigma_rho;  // GSASR's form: corner pixels' centres at ±1. Otherwise Cholesky factors, in pixels.
  double window;   // half the side of the square outside which nothing is drawn, in the units of `means`

  RK_HD int primitives() const { return images * count; }
  RK_HD int64_t pixels() const { return int64_t(width) * height; }
  RK_HD const float* color(int n) const { return colors + int64_t(n) * channels; }

  // An empty box for a Gaussian that is out of view, flat or not finite.
  RK_HD Footprint footprint(int n) const {
    const float* mean = means + 2 * int64_t(n);
    const Cholesky l = factor(n);
    const Turn turn = turn_of(l);
    Ellipse e = ellipse_of(l, turn);
    const bool drawable = is_finite(mean[0]) && is_finite(mean[1]) && is_finite(l.l11) &&
                          is_finite(turn.sigma_y) && is_finite(e.a) && is_finite(e.b) && is_finite(e.c);
    if (!drawable) return {PixelBox::none(), {0.f, 0.f, 1.f, 0.f, 1.f}};
    const double origin = sigma_rho ? 1.0 : -0.5;
    const double x = (mean[0] + origin) * unit_x(), y = (mean[1] + origin) * unit_y();
    const double half_width = vmin(double(cutoff) * std::fabs(l.l11), window * unit_x());
    const double half_height = vmin(double(cutoff) * turn.sigma_y, window * unit_y());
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

  // The footprint, or an empty box if the colour would spoil the image.
  RK_HD Footprint drawn_footprint(int n) const {
    Footprint drawn = footprint(n);
    if (!has_finite_color(n)) drawn.box = PixelBox::none();
    return drawn;
  }

  // Writes the gradient that the sums over C channels give. Later groups of channels add to the first one's.
  template <int C>
  RK_HD void store_gradient(int n, bool drawn, const float* sums, int first_channel,
                            const Gradients& to) const {
    ShapeGradient g = {};
    if (drawn) g = ellipse_vjp(factor(n), sums);
    float shape[3] = {g.factor.l11, g.factor.l21, g.factor.l22};
    if (drawn && sigma_rho) {
      const SigmaRho s = cholesky_vjp(sigma_rho_in_pixels(n), g.factor);
      shape[0] = s.sigma_x * unit_x(), shape[1] = s.sigma_y * unit_y(), shape[2] = s.rho;
    }
    const auto put = [&](float& place, float value) { place = first_channel ? place + value : value; };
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
    return sigma_rho ? cholesky_of(sigma_rho_in_pixels(n)) : Cholesky{shape[0], shape[1], shape[2]};
  }
};

// Images are (images, height, width, channels).
template <class Backend>
struct Kernels {
  Device device;

  size_t forward_bytes(const Inputs& in) const;
  size_t backward_bytes(const Inputs& in) const;
  void forward(const Inputs& in, void* scratch, float* image, int* kept) const;
  void backward(const Inputs& in, void* scratch, const float* grad_image, const int* kept,
                const Gradients& out) const;
};

}  // namespace rk::gaussians2d
