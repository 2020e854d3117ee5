// One point in the image, and a pixel's fragments one after another.
#pragma once

#include "points/settings.h"
#include "unsorted_raster/grid_index.h"

namespace rk::points {

using namespace unsorted_raster;

// What `norm` divides by at the least.
constexpr float kMinSum = 1e-4f;

// Of a squared radius. It covers no more than a smaller one would, and its inverse leaves room for a
// gradient.
constexpr float kMinLimit = 1e-20f;

struct alignas(16) Disc {
  float x, y, depth;
  float limit;  // the squared radius

  template <class T>
  RK_HD T distance2(T pixel_x, T pixel_y) const {
    const T dx = pixel_x - x, dy = pixel_y - y;
    return dx * dx + dy * dy;
  }
};

// One that is not drawn is all zeros.
struct alignas(32) Point {
  Disc disc;
  float opacity, features[kHead];

  RK_HD bool drawn() const { return disc.limit > 0.f; }
  RK_HD float alpha(float distance2) const { return opacity * vmax(1.f - distance2 / disc.limit, 0.f); }
};

struct Projection {
  Inputs in;
  Point* records;

  RK_HD PixelBox operator()(const Camera<float>& camera, int item) const {
    const Float3 center = camera.to_camera(in.position(item));
    const auto [x, y] = project_point(in.cameras, camera, center).pixel;
    const float radius = in.radii[item];
    Point point = {{x, y, center.z, vmax(kMinLimit, radius * radius)}, in.opacity(item)};
    const bool finite = in.read_head(item, point.features) && is_finite(x) && is_finite(y) &&
                        is_finite(center.z) && is_finite(point.disc.limit) && is_finite(point.opacity);
    const bool drawn =
        finite && radius > 0.f && point.opacity >= 0.f && center.z > in.near && center.z <= in.far;
    const PixelBox box =
        drawn ? pixels_within(in.dims, x - radius, y - radius, x + radius, y + radius) : PixelBox::none();
    records[item] = box.empty() ? Point{} : point;
    return box;
  }
};

// A pixel on the way through its fragments, nearest first. Depths count from the first one's, to keep the
// digits of their differences.
struct Compositor {
  float through = 1.f, weight = 0.f, front = 0.f, behind = 0.f;

  // Returns the fragment's weight. Its z is positive.
  RK_HD float add(int mode, float alpha, float z) {
    const float own = mode == kAlpha ? alpha * through : alpha;
    front = covered() ? front : z;
    through *= 1.f - alpha, weight += own, behind += own * (z - front);
    return own;
  }

  RK_HD bool covered() const { return front > 0.f; }
  RK_HD bool has_depth() const { return weight >= kMinWeight; }

  // What the weighted sum of the features is multiplied by.
  RK_HD float scale(int mode) const { return mode == kNorm ? 1.f / vmax(weight, kMinSum) : 1.f; }

  // From the first fragment.
  RK_HD float mean_offset() const { return has_depth() ? behind / weight : 0.f; }
  RK_HD float mean_depth() const { return has_depth() ? front + mean_offset() : 0.f; }
};

}  // namespace rk::points
