// 3D Gaussians among MVP primitives: splats interleaved by depth with a ray's samples.
//
// With G the splats' own image and A the primitives' alpha, the whole is V + (1 - A) G. V is what ray
// marching gives if each sample's rgb_step is first composited under the splats in front of it. Its weight
// stays the same.
//
// A sample stands for the step around it. A splat within that step is in front of a fraction of it, so the
// image is continuous in a splat's depth.
#pragma once

#include "gaussians3d/rasterize_math.h"
#include "mvp/ray_gen.h"

namespace rk::mvp {

// A splat evaluated at one pixel.
struct SplatFragment {
  int list_index, splat_id;  // its index in the tile lists, and among the splats
  gaussians3d::LocalConic local_conic;
  float dx, dy;  // from its centre to the pixel's
  float alpha, transmittance;
  Float4 rgb_step;  // its colour, and then its depth in steps along the ray

  RK_HD float weight() const { return alpha * transmittance; }

  // The fraction of that step's samples that lies in front of the splat.
  RK_HD float step_fraction(int step) const { return clamp(rgb_step[3] - float(step) + .5f, 0.f, 1.f); }
};

// A front-to-back iterator over a pixel's splats, by the compositing rules of gaussians3d/rasterize_math.h.
class SplatCursor {
 public:
  SplatCursor() = default;

  RK_HD SplatCursor(const Inputs& in, const Ray& ray, int index)
      : in_(&in.splats), depth_(ray.depth), depth_delta_(ray.depth_delta) {
    if (index < 0 || !in_->splats) return;
    const TileGrid& grid = in_->grid;
    const int row = index / grid.width, image = row / grid.height;
    const int x = index - row * grid.width, y = row - image * grid.height;
    const int tile = (image * grid.tiles_y() + y / kTileHeight) * grid.tiles_x() + x / kTileWidth;
    patch_bit_ = 1u << (y % kTileHeight / kPatchSize * kPatchesX + x % kTileWidth / kPatchSize);
    x_ = x + .5f, y_ = y + .5f;
    depth_limit_ = in.ray_source.depth_limits ? in.ray_source.depth_limits[index] : INFINITY;
    list_index_ = in_->starts[tile], end_ = in_->ends[tile];
    seek();
  }

  RK_HD float transmittance() const { return transmittance_; }
  RK_HD bool is_done() const { return next_depth_ == INFINITY; }

  // Calls visit(fragment) for the remaining splats, up to the far end of this step.
  template <class Visit>
  RK_HD void advance(int step, Visit visit) {
    using namespace gaussians3d;
    for (const float bound = depth_ + (float(step) + .5f) * depth_delta_; next_depth_ < bound; seek()) {
      const int list_index = list_index_++, splat_id = in_->ids[list_index];
      const Splat splat = in_->splats[splat_id];
      const float dx = x_ - splat.x, dy = y_ - splat.y;
      const LocalConic local_conic = LocalConic::from_splat(splat, dx, dy);
      const float power = splat.log_opacity - local_conic.u * local_conic.u - local_conic.v * local_conic.v;
      if (!(power >= kLogMinAlpha)) continue;
      const float alpha = vmin(vexp2(power), kMaxAlpha), next_transmittance = transmittance_ * (1.f - alpha);
      if (next_transmittance <= kMinTransmittance) {
        list_index_ = end_;
        continue;
      }
      const Float4 rgb_step =
          to_float4(load3(in_->colors + 3 * size_t(splat_id)), (splat.depth - depth_) / depth_delta_);
      visit(SplatFragment{list_index, splat_id, local_conic, dx, dy, alpha, transmittance_, rgb_step});
      transmittance_ = next_transmittance;
    }
  }

 private:
  // Skips to the next list entry that overlaps the pixel's patch.
  RK_HD void seek() {
    while (list_index_ < end_ && !(in_->keys[list_index_] & patch_bit_)) ++list_index_;
    next_depth_ = list_index_ < end_ ? in_->splats[in_->ids[list_index_]].depth : INFINITY;
    if (next_depth_ >= depth_limit_) next_depth_ = INFINITY;
  }

  const TiledSplats* in_ = nullptr;
  float depth_ = 0.f, depth_delta_ = 0.f, x_ = 0.f, y_ = 0.f, depth_limit_ = INFINITY;
  unsigned patch_bit_ = 0;
  int list_index_ = 0, end_ = 0;
  float next_depth_ = INFINITY, transmittance_ = 1.f;
};

// The splats in front of a ray's samples, which must come in the order of their steps.
class SplatForeground {
 public:
  SplatForeground() = default;
  RK_HD SplatForeground(const Inputs& in, const Ray& ray, int index) : cursor_(in, ray, index) {}

  // Composites a sample's rgb_step under the splats in front of it.
  RK_HD Float4 over(Float4 rgb_step, int step) {
    if (step != step_) {
      step_ = step, in_front_ = sum_, transmittance_ = cursor_.transmittance();
      cursor_.advance(step, [&](const SplatFragment& fragment) {
        const float weight = fragment.weight() * (1.f - fragment.step_fraction(step));
        sum_ += fragment.rgb_step * fragment.weight();
        in_front_ += fragment.rgb_step * weight, transmittance_ -= weight;
      });
    }
    return in_front_ + rgb_step * transmittance_;
  }

  // The splats' transmittance at the latest sample.
  RK_HD float transmittance() const { return transmittance_; }

 private:
  SplatCursor cursor_;
  Float4 sum_ = {}, in_front_ = {};
  float transmittance_ = 1.f;
  int step_ = -1;
};

// The foreground of a medium without splats.
struct NoForeground {
  NoForeground() = default;
  RK_HD NoForeground(const Inputs&, const Ray&, int) {}

  RK_HD Float4 over(Float4 rgb_step, int) { return rgb_step; }
  RK_HD float transmittance() const { return 1.f; }
};

}  // namespace rk::mvp
