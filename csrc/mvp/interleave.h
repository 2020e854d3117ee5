// 3D Gaussians between a ray's samples, interleaved by depth.
//
// With G the splats' own image and A the boxes' alpha, the whole is V + (1 - A) G. V is what the march
// gives if each sample's shade is first composited under the splats in front of it. Its weight stays the
// same.
//
// A sample stands for the step around it. A splat within that step is in front of a share of it, so the
// image is continuous in a splat's depth.
#pragma once

#include "gaussians3d/rasterize_math.h"
#include "mvp/ray_gen.h"

namespace rk::mvp {

// A splat as one pixel blends it.
struct SplatFragment {
  int entry, item;  // its index in the tile lists, and among the splats
  gaussians3d::LocalConic local_conic;
  float dx, dy;  // from its centre to the pixel's
  float alpha, transmittance;
  Float4 shade;  // its colour, and then its depth in steps along the ray

  RK_HD float weight() const { return alpha * transmittance; }

  // The share of that step's samples that lies in front of it.
  RK_HD float step_fraction(int step) const { return clamp(shade[3] - float(step) + .5f, 0.f, 1.f); }
};

// Goes through a pixel's splats from front to back, by the rules of gaussians3d/rasterize_math.h.
class SplatCursor {
 public:
  SplatCursor() = default;

  RK_HD SplatCursor(const Inputs& in, const Ray& ray, int index)
      : in_(&in.splats), depth_(ray.depth), depth_stride_(ray.depth_stride) {
    if (index < 0 || !in_->splats) return;
    const TileGrid& grid = in_->grid;
    const int row = index / grid.width, image = row / grid.height;
    const int x = index - row * grid.width, y = row - image * grid.height;
    const int tile = (image * grid.tiles_y() + y / kTileHeight) * grid.tiles_x() + x / kTileWidth;
    patch_bit_ = 1u << (y % kTileHeight / kPatchSize * kPatchesX + x % kTileWidth / kPatchSize);
    x_ = x + .5f, y_ = y + .5f, limit_ = in.sight.limits ? in.sight.limits[index] : INFINITY;
    entry_ = in_->starts[tile], end_ = in_->ends[tile];
    seek();
  }

  RK_HD float transmittance() const { return transmittance_; }
  RK_HD bool is_done() const { return next_depth_ == INFINITY; }

  // Calls visit(fragment) for the splats that are left, up to the far end of this step.
  template <class Visit>
  RK_HD void advance(int step, Visit visit) {
    using namespace gaussians3d;
    for (const float bound = depth_ + (float(step) + .5f) * depth_stride_; next_depth_ < bound; seek()) {
      const int entry = entry_++, item = in_->items[entry];
      const Splat splat = in_->splats[item];
      const float dx = x_ - splat.x, dy = y_ - splat.y;
      const LocalConic local_conic = LocalConic::from_splat(splat, dx, dy);
      const float power = splat.log_opacity - local_conic.u * local_conic.u - local_conic.v * local_conic.v;
      if (!(power >= kLogMinAlpha)) continue;
      const float alpha = vmin(vexp2(power), kMaxAlpha), left = transmittance_ * (1.f - alpha);
      if (left <= kMinTransmittance) {
        entry_ = end_;
        continue;
      }
      const Float4 shade =
          to_float4(load3(in_->colors + 3 * size_t(item)), (splat.depth - depth_) / depth_stride_);
      visit(SplatFragment{entry, item, local_conic, dx, dy, alpha, transmittance_, shade});
      transmittance_ = left;
    }
  }

 private:
  // Moves on to an entry that touches the pixel's patch.
  RK_HD void seek() {
    while (entry_ < end_ && !(in_->keys[entry_] & patch_bit_)) ++entry_;
    next_depth_ = entry_ < end_ ? in_->splats[in_->items[entry_]].depth : INFINITY;
    if (next_depth_ >= limit_) next_depth_ = INFINITY;
  }

  const TiledSplats* in_ = nullptr;
  float depth_ = 0.f, depth_stride_ = 0.f, x_ = 0.f, y_ = 0.f, limit_ = INFINITY;
  unsigned patch_bit_ = 0;
  int entry_ = 0, end_ = 0;
  float next_depth_ = INFINITY, transmittance_ = 1.f;
};

// The splats in front of a ray's samples, which must come in the order of their steps.
class SplatForeground {
 public:
  SplatForeground() = default;
  RK_HD SplatForeground(const Inputs& in, const Ray& ray, int index) : cursor_(in, ray, index) {}

  // A sample's shade, composited under them.
  RK_HD Float4 over(Float4 shade, int step) {
    if (step != step_) {
      step_ = step, in_front_ = sum_, transmittance_ = cursor_.transmittance();
      cursor_.advance(step, [&](const SplatFragment& fragment) {
        const float weight = fragment.weight() * (1.f - fragment.step_fraction(step));
        sum_ += fragment.shade * fragment.weight();
        in_front_ += fragment.shade * weight, transmittance_ -= weight;
      });
    }
    return in_front_ + shade * transmittance_;
  }

  // At the latest sample.
  RK_HD float transmittance() const { return transmittance_; }

 private:
  SplatCursor cursor_;
  Float4 sum_ = {}, in_front_ = {};
  float transmittance_ = 1.f;
  int step_ = -1;
};

struct NoForeground {
  NoForeground() = default;
  RK_HD NoForeground(const Inputs&, const Ray&, int) {}

  RK_HD Float4 over(Float4 shade, int) { return shade; }
  RK_HD float transmittance() const { return 1.f; }
};

}  // namespace rk::mvp
