// The projection of a point to a disc, and the compositors.
#pragma once

#include "points/settings.h"
#include "unsorted_raster/grid_index.h"

namespace rk::points {

using namespace unsorted_raster;

// The smallest divisor of the `norm` compositor.
constexpr float kMinAlphaSum = 1e-4f;

// The smallest squared radius. It covers no more pixels than a smaller one would, and its inverse leaves a
// gradient within float32's range.
constexpr float kMinRadius2 = 1e-20f;

struct alignas(16) Disc {
  float x, y, depth;
  float radius2;  // in square pixels

  template <class T>
  RK_HD T dist2(T pixel_x, T pixel_y) const {
    const T dx = pixel_x - x, dy = pixel_y - y;
    return dx * dx + dy * dy;
  }
};

// A projected point. One that is culled is all zeros.
struct alignas(32) Point {
  Disc disc;
  float opacity, features[kInlineChannels];

  RK_HD bool visible() const { return disc.radius2 > 0.f; }
  RK_HD float alpha(float dist2) const { return opacity * vmax(1.f - dist2 / disc.radius2, 0.f); }
};

// Writes a point's record, and returns its pixel box.
struct ProjectForward {
  Inputs in;
  Point* records;

  RK_HD PixelBox operator()(const Camera<float>& camera, int primitive) const {
    const Float3 center = camera.to_camera(in.position(primitive));
    const auto [x, y] = project_point(in.cameras, camera, center).pixel;
    const float radius = in.radii[primitive];
    Point point = {{x, y, center.z, vmax(kMinRadius2, radius * radius)}, in.opacity(primitive)};
    const bool finite = in.load_inline_features(primitive, point.features) && is_finite(x) && is_finite(y) &&
                        is_finite(center.z) && is_finite(point.disc.radius2) && is_finite(point.opacity);
    const bool visible =
        finite && radius > 0.f && point.opacity >= 0.f && center.z > in.near && center.z <= in.far;
    const PixelBox box =
        visible ? pixel_bounds(in.dims, x - radius, y - radius, x + radius, y + radius) : PixelBox::none();
    records[primitive] = box.empty() ? Point{} : point;
    return box;
  }
};

// Composites one pixel's fragments front to back. Depths are relative to the first one's, so that their
// differences stay precise.
struct Compositor {
  float transmittance = 1.f, weight = 0.f, front = 0.f, offset_sum = 0.f;

  // Adds a fragment and returns its weight. `z` must be positive.
  RK_HD float add(int mode, float alpha, float z) {
    const float fragment_weight = mode == kAlpha ? alpha * transmittance : alpha;
    front = covered() ? front : z;
    transmittance *= 1.f - alpha, weight += fragment_weight, offset_sum += fragment_weight * (z - front);
    return fragment_weight;
  }

  RK_HD bool covered() const { return front > 0.f; }
  RK_HD bool has_depth() const { return weight >= kMinWeight; }

  // The factor that normalises the weighted sum of the features.
  RK_HD float scale(int mode) const { return mode == kNorm ? 1.f / vmax(weight, kMinAlphaSum) : 1.f; }

  // The weighted mean depth, relative to the first fragment's.
  RK_HD float mean_offset() const { return has_depth() ? offset_sum / weight : 0.f; }
  RK_HD float mean_depth() const { return has_depth() ? front + mean_offset() : 0.f; }
};

}  // namespace rk::points
