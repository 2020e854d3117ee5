// The target of a subpixel step, for both devices.
//
// A fit to the pixel centres alone lets thin Gaussians cancel there and not between them, which shows as
// hairlines in an enlarged render. So some steps fit the image half a pixel to one side, against an
// interpolation. That is exact where the image is flat, and only a guess at an edge, so its weight falls with
// the local contrast.
#pragma once

#include "core/real.h"

namespace rk::gaussians2d {

// Where a step samples the image, in half pixels from the pixel centres: each is -1, 0 or 1.
struct Offset {
  int x, y;

  RK_HD bool any() const { return x || y; }
};

struct SubpixelSettings {
  float flat_weight, edge_weight;  // in the loss, where a pixel centre has 1
  float flat_contrast;             // the contrast at which the weight is midway
};

// The taps reach this many pixels to either side.
constexpr int kSubpixelReach = 3;

// Lanczos-3 at half a pixel towards `side`, of the values at(distance).
template <class T, class At>
RK_HD T interpolate(int side, At at) {
  if (!side) return at(0);
  return 0.61141f * (at(0) + at(side)) - 0.13587f * (at(-side) + at(2 * side)) +
         0.02446f * (at(-2 * side) + at(3 * side));
}

// Writes the C channels at `offset` from a pixel, and returns their weight. at(channel, dx, dy) is a
// neighbour, and mask(dx, dy) its weight. Ringing is limited by the range of the nearest four.
template <int C, class T, class At, class Mask>
RK_HD T subpixel_sample(Offset offset, const SubpixelSettings& s, At at, Mask mask, T* values) {
  constexpr float kMaxOvershoot = 0.25f;
  T contrast = {};
  for (int k = 0; k < C; ++k) {
    const T a = at(k, 0, 0), b = at(k, offset.x, 0), c = at(k, 0, offset.y), d = at(k, offset.x, offset.y);
    const T low = vmin(vmin(a, b), vmin(c, d)), high = vmax(vmax(a, b), vmax(c, d));
    const T value = interpolate<T>(
        offset.y, [&](int dy) { return interpolate<T>(offset.x, [&](int dx) { return at(k, dx, dy); }); });
    values[k] = clamp(value, low - kMaxOvershoot * (high - low), high + kMaxOvershoot * (high - low));
    contrast = vmax(contrast, (high - low) / s.flat_contrast);
  }
  const T masked =
      vmin(vmin(mask(0, 0), mask(offset.x, 0)), vmin(mask(0, offset.y), mask(offset.x, offset.y)));
  return masked * (s.edge_weight + (s.flat_weight - s.edge_weight) / (1.f + contrast * contrast));
}

// The same at flat index `pixel` of an image (C, height, width), past whose border the border's pixels
// repeat. `mask` may be null.
template <int C>
RK_HD float subpixel_sample(Offset offset, const SubpixelSettings& s, const float* image, const float* mask,
                            int width, int height, int pixel, float* values) {
  const int x = pixel % width, y = pixel / width;
  const auto index = [&](int dx, int dy) {
    return clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1);
  };
  return subpixel_sample<C>(
      offset, s,
      [&](int channel, int dx, int dy) { return image[int64_t(channel) * width * height + index(dx, dy)]; },
      [&](int dx, int dy) { return mask ? mask[index(dx, dy)] : 1.f; }, values);
}

}  // namespace rk::gaussians2d
