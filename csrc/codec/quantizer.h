// The lattice on which a .g2d file stores a 2D Gaussian, for both devices. docs/g2d-format.md specifies it.
//
// Scale a Gaussian to unit L2 norm, and measure its amplitude in the file's one quantisation step. Small
// errors in its parameters then add up to a squared error of, with m the amplitude's norm and r = σ1 / σ2,
//   |δamplitude|² + m²/2 · (δln σ1² + δln σ2² + (r - 1/r)² δangle² / 2 + δu² + δv²)
// where (u, v) is the centre in the Gaussian's own sigmas. So the amplitude is rounded first, and every other
// step follows from it, such that each rounding costs about the same. No step is stored.
#pragma once

#include "codec/fixed_point.h"
#include "gaussians2d/math.h"

namespace rk::codec {

using gaussians2d::Axes;
using gaussians2d::Ellipse;

constexpr int kMaxChannels = 4;
constexpr int kMaxAmplitude = (1 << 20) - 1;
// The minor sigma is at least 2^kLogMinSigma pixels, and the major one at most kOctaves above that.
constexpr int kLogMinSigma = -5 * kOne / 4, kOctaves = 12;
constexpr int kMaxAngles = 4096, kMaxPositionsPerPixel = 64, kMaxCell = 255;

// The steps at a norm of 1, as logs: of sizes in octaves, of angles in π / 2 over r - 1/r, and of positions
// in sigmas. They are near the formula's, and were tuned from there, as was the power of the norm.
constexpr int kLogSizeStep = kOne, kLogAngleStep = 5 * kOne / 16, kLogPositionStep = 9 * kOne / 16;

// A Gaussian's integers.
struct Code {
  int amplitude[kMaxChannels];  // zero past the image's channels
  int minor, ratio;             // log σ2 above its minimum, and log σ1 / σ2, in size steps
  int angle;                    // of the major axis, in steps over half a turn
  int column, row;              // the cell
  int x, y;                     // the position within the cell

  RK_HD int64_t squared_norm() const {
    int64_t sum = 0;
    for (int k = 0; k < kMaxChannels; ++k) sum += int64_t(amplitude[k]) * amplitude[k];
    return sum;
  }
  RK_HD int log_norm() const { return fixed_log2(vmax<int64_t>(squared_norm(), 1)) / 2; }
};

// The numbers of positions within a cell.
struct Positions {
  int x, y;
  bool steep;  // whether the major axis is nearer to y than to x
};

struct Quantizer {
  int width, height;
  int cell;    // the side of a cell, in pixels
  float step;  // of the amplitudes

  RK_HD int columns() const { return ceil_div(width, cell); }
  RK_HD int rows() const { return ceil_div(height, cell); }

  // log2 of how much finer than the coarsest a Gaussian's other steps are. It needs the amplitude.
  RK_HD int precision(const Code& code) const { return code.log_norm() * 15 >> 4; }

  // The step of `minor` and `ratio`, in fixed-point octaves.
  RK_HD int size_step(int precision) const {
    return int(clamp<int64_t>(fixed_exp2(kFractionBits * kOne + kLogSizeStep - precision), 16, kOne));
  }

  // The number of angles, for a log ratio in fixed point. It is even, so that both image axes are among them.
  RK_HD int angles(int precision, int ratio) const {
    if (ratio == 0) return 1;
    const int eccentricity = fixed_log2(fixed_exp2(16 * kOne + ratio) - fixed_exp2(16 * kOne - ratio));
    return 2 * int(clamp<int64_t>(rounded_exp2(eccentricity - 16 * kOne + precision - kLogAngleStep), 1,
                                  kMaxAngles / 2));
  }

  // The image axis nearer to the major axis gets a coarse step, by the marginal sigma, and the other a fine
  // one, by the conditional sigma. Their product is σ1·σ2, as on a grid along the Gaussian's own axes.
  RK_HD Positions positions(int precision, int minor, int ratio, int angle, int angles) const {
    const int eighths = 4 * angle * kOne / angles;  // of a turn
    const int tilt = kOne - std::abs(eighths % (2 * kOne) - kOne);
    const int shortening = (tilt * tilt >> kFractionBits) * vmin(ratio * 3 / 4, +kOne) >> (kFractionBits + 1);
    const int fine = fixed_log2(cell) + precision - kLogPositionStep - kLogMinSigma - minor;
    const auto count = [&](int log) {
      return int(clamp<int64_t>(rounded_exp2(log), 1, cell * kMaxPositionsPerPixel));
    };
    const int along = count(fine - ratio + shortening), across = count(fine - shortening);
    const bool steep = eighths > kOne && eighths < 3 * kOne;
    return {steep ? across : along, steep ? along : across, steep};
  }

  // What a code stands for. Pixel centres are at integers, and a colour is its amplitude times `gain`.
  struct Values {
    float x, y;
    Axes<float> axes;
    float gain;
  };

  RK_HD Values dequantize(const Code& code) const {
    const int fine = precision(code), size = size_step(fine), count = angles(fine, code.ratio * size);
    const Positions n = positions(fine, code.minor * size, code.ratio * size, code.angle, count);
    const Axes<float> axes = dequantize_axes(code, size, count);
    return {center(code.column, code.x, n.x), center(code.row, code.y, n.y), axes,
            step / std::sqrt(kPi * axes.major * axes.minor)};
  }

  // Returns the nearest code, and adds the squares of its errors, in steps, to `error`. Any float is safe.
  template <int C>
  RK_HD Code quantize(const Ellipse& e, const float* color, float& error) const {
    const auto round = [&](float value, int low, int high) {
      const float nearest = std::floor(clamp(value, float(low), float(high)) + 0.5f);
      error += (value - nearest) * (value - nearest);
      return int(nearest);
    };
    Code code = {};
    const float norm = std::sqrt(kPi / (e.a * e.c)) / step;
    for (int k = 0; k < C; ++k) code.amplitude[k] = round(color[k] * norm, -kMaxAmplitude, kMaxAmplitude);

    const Axes<float> axes = gaussians2d::to_axes<float>(e);
    const int fine = precision(code), size = size_step(fine), sizes = kOctaves * kOne / size;
    const auto in_steps = [&](float sigma) { return (std::log2(sigma) * kOne - kLogMinSigma) / float(size); };
    code.minor = round(in_steps(axes.minor), 0, sizes);
    code.ratio = round(in_steps(axes.major) - float(code.minor), 0, sizes - code.minor);
    const int count = angles(fine, code.ratio * size);
    if (count > 1) code.angle = (round(axes.angle / kPi * float(count), -count, count) + count) % count;

    // Babai's rounding: after the coarse coordinate, slide along the ridge to where that was rounded to.
    const Positions n = positions(fine, code.minor * size, code.ratio * size, code.angle, count);
    const auto place = [&](float value, int cells, int per_cell, int& index, int& within) {
      const int point =
          round((value + 0.5f) * (float(per_cell) / float(cell)) - 0.5f, 0, cells * per_cell - 1);
      index = point / per_cell, within = point % per_cell;
      return center(index, within, per_cell) - value;
    };
    const float xy = e.a * e.b;
    if (n.steep) {
      const float dy = place(e.y, rows(), n.y, code.row, code.y);
      place(e.x - dy * xy / (e.a * e.a), columns(), n.x, code.column, code.x);
    } else {
      const float dx = place(e.x, columns(), n.x, code.column, code.x);
      place(e.y - dx * xy / (e.b * e.b + e.c * e.c), rows(), n.y, code.row, code.y);
    }
    return code;
  }

 private:
  RK_HD float center(int index, int within, int per_cell) const {
    return float(index * cell) + ((float(within) + 0.5f) * float(cell) / float(per_cell) - 0.5f);
  }

  RK_HD static Axes<float> dequantize_axes(const Code& code, int size, int angles) {
    const auto sigma = [&](int steps) { return std::exp2(float(kLogMinSigma + steps * size) / kOne); };
    return {sigma(code.minor + code.ratio), sigma(code.minor), kPi * float(code.angle) / float(angles)};
  }
};

}  // namespace rk::codec
