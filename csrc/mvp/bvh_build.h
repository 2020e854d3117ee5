// The BVH build. The forward pass runs its steps in order:
//   1. HilbertKeys::estimate_bounds finds where each scene's primitives lie.
//   2. A radix sort orders the primitives by HilbertKeys::key, into `Bvh::order`.
//   3. build_bvh computes the nodes' AABBs bottom-up, level by level.
#pragma once

#include "core/radix_sort.h"
#include "core/runner.h"
#include "mvp/bvh.h"

namespace rk::mvp {

// A world-space axis-aligned bounding box, which starts empty.
struct AABB {
  Float4 low = broadcast4(INFINITY), high = broadcast4(-INFINITY);

  RK_HD bool valid() const { return low[0] <= high[0]; }
  RK_HD void add(Float4 center, Float4 half) {
    low = vmin(center - half, low), high = vmax(center + half, high);
  }
  RK_HD void add(const AABB& other) { low = vmin(other.low, low), high = vmax(other.high, high); }

  // Converts to a node's bounds, padded by more than the rounding error.
  RK_HD NodeBounds to_node_bounds() const {
    if (!valid()) return {{}, {-INFINITY, -INFINITY, -INFINITY}};
    const Float4 center = (low + high) * 0.5f, half = (high - low) * 0.5f + (vabs(low) + vabs(high)) * 1e-6f;
    return {{center[0], center[1], center[2]}, {half[0], half[1], half[2]}};
  }
};

// One primitive's position, inverse scale and rotation, as the caller gave them.
struct PrimitiveParams {
  Float3 position, inverse_scale;
  Mat33<float> rotation;

  RK_HD PrimitiveParams(const Primitives& primitives, size_t primitive)
      : position(load3(primitives.positions + 3 * primitive)),
        inverse_scale(load3(primitives.inverse_scales + 3 * primitive)) {
    const float* r = primitives.rotations + 9 * primitive;
    rotation = {load3(r), load3(r + 3), load3(r + 6)};
  }

  RK_HD Pose pose() const {
    const Float3 x = rotation.x * inverse_scale, y = rotation.y * inverse_scale,
                 z = rotation.z * inverse_scale;
    return {{{x.x, x.y, x.z, position.x}, {y.x, y.y, y.z, position.y}, {z.x, z.y, z.z, position.z}}};
  }

  // The world-space AABB, which is empty if the primitive is singular or not finite.
  // x - p = R⁻ᵀ (y / s), and the rows of R⁻ᵀ are cross products of those of R, over the determinant.
  RK_HD AABB aabb() const {
    constexpr float kMaxCoordinate = 1e18f;
    const auto& [a, b, c] = rotation;
    const Float4 scale = vmin(vabs(1.f / to_float4(inverse_scale, 1.f)), broadcast4(kMaxCoordinate));
    const auto extent = [&](const Float3& row) { return sum_xyz(vabs(to_float4(row)) * scale); };
    const Float4 half = Float4{extent(cross(b, c)), extent(cross(c, a)), extent(cross(a, b)), 0.f} *
                        (1.f / vabs(dot(a, cross(b, c))));
    const bool bounded = inverse_scale.x != 0.f && inverse_scale.y != 0.f && inverse_scale.z != 0.f;
    const bool valid = bounded && is_finite(sum_xyz(half + to_float4(inverse_scale))) &&
                       sum_xyz(vabs(to_float4(position))) < kMaxCoordinate;
    AABB bounds;
    if (valid) bounds.add(to_float4(position), half);
    return bounds;
  }
};

// The index along a Hilbert curve of a cell with `bits` bits for each axis, by Skilling's transform (2004).
RK_HD uint32_t hilbert_key(uint32_t x, uint32_t y, uint32_t z, int bits) {
  for (int bit = bits - 1; bit > 0; --bit) {
    const uint32_t below = (1u << bit) - 1;
    const auto reflect_or_swap = [&](uint32_t& other) {
      const uint32_t swapped = (x ^ other) & below;
      if (other >> bit & 1) {
        x ^= below;
      } else {
        x ^= swapped, other ^= swapped;
      }
    };
    reflect_or_swap(x), reflect_or_swap(y), reflect_or_swap(z);
  }
  uint32_t key = 0;
  for (int bit = bits - 1; bit >= 0; --bit)
    key = key << 3 | (x >> bit & 1) << 2 | (y >> bit & 1) << 1 | (z >> bit & 1);
  for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;  // it was a Gray code
  return key;
}

// The primitives' sort keys: the scene, then the Hilbert index. The curve spans robust bounds of the
// positions, estimated from a sample, and the space outside is contracted towards them. So a distant outlier
// does not squeeze all the others into one cell.
class HilbertKeys {
 public:
  HilbertKeys(Arena& arena, const Primitives& primitives)
      : primitives_(primitives),
        scene_bits_(std::bit_width(unsigned(vmax(primitives.scenes - 1, 0)))),
        axis_bits_(vmin(int(std::bit_width(unsigned(primitives.count))) / 2 + 1,
                        vmin(kMaxBits, (31 - scene_bits_) / 3))),
        bounds_(arena.allocate<RobustBounds>(primitives.scenes)) {}

  int bits() const { return scene_bits_ + 3 * axis_bits_; }

  // Takes order statistics of the sampled positions: each coordinate finds its rank among the others.
  template <class Runner>
  void estimate_bounds(const Runner& runner) const {
    const HilbertKeys keys = *this;
    runner.for_each(primitives_.scenes * 3 * kSamples, [keys] RK_LAMBDA(int task) {
      const int index = task % kSamples, axis = task / kSamples % 3, scene = task / kSamples / 3;
      const float value = keys.sample(scene, axis, index);
      int rank = 0;
      for (int k = 0; k < kSamples; ++k) {
        const float other = keys.sample(scene, axis, k);
        rank += other < value || (other == value && k < index);
      }
      if (rank == kTrimmed) keys.bounds_[scene].low[axis] = value;
      if (rank == kSamples - 1 - kTrimmed) keys.bounds_[scene].high[axis] = value;
    });
  }

  RK_HD uint32_t key(int primitive) const {
    const int scene = primitive / primitives_.count;
    const Float4 low = to_float4(load3(bounds_[scene].low)), high = to_float4(load3(bounds_[scene].high)),
                 size = high - low;
    const float width = vmax(vmax(size[0], size[1]), size[2]), cells = 1 << axis_bits_;
    const Float4 offset =
        to_float4(load3(primitives_.positions + size_t(3) * primitive)) - (low + high) * 0.5f;
    const Float4 contracted = offset * (1.f / (vabs(offset) + width));
    const Int4 cell =
        truncate_to_int4(clamp((contracted + 1.f) * (cells / 2), Float4{}, broadcast4(cells - 1)));
    return uint32_t(scene) << 3 * axis_bits_ | hilbert_key(cell[0], cell[1], cell[2], axis_bits_);
  }

  RK_HD float sample(int scene, int axis, int k) const {
    const size_t primitive = size_t(scene) * primitives_.count + golden_ratio_sample(k, primitives_.count);
    const float value = primitives_.positions[3 * primitive + axis];
    return is_finite(value) ? value : 0.f;
  }

 private:
  static constexpr int kSamples = 32, kTrimmed = 3, kMaxBits = 10;

  struct RobustBounds {
    float low[3], high[3];
  };

  Primitives primitives_;
  int scene_bits_, axis_bits_;
  RobustBounds* bounds_;
};

// Computes a node's AABB from its children's. A leaf also stores its primitives' poses.
RK_HD void build_bvh_node(const Bvh& bvh, const Primitives& primitives, int scene, int node) {
  AABB node_aabb;
  for (int k = 0; k < kBvhWidth; ++k) {
    if (!bvh.is_leaf(node)) {
      if (const int child = bvh.child_node(node, k); child >= 0) {
        const NodeBounds& bounds = bvh.bounds(scene, child);
        node_aabb.add(to_float4(load3(bounds.center)), to_float4(load3(bounds.half)));
      }
    } else if (const int primitive = bvh.child_primitive(scene, node, k); primitive >= 0) {
      PrimitiveParams params(primitives, primitive);
      const AABB aabb = params.aabb();
      if (!aabb.valid()) params.position.x = NAN;
      node_aabb.add(aabb), bvh.poses[primitive] = params.pose();
    }
  }
  bvh.bounds(scene, node) = node_aabb.to_node_bounds();
}

// Builds the BVH bottom-up, one level at a time. `bvh.order` must be sorted already.
template <class Runner>
void build_bvh(const Runner& runner, const Bvh& bvh, const Primitives& primitives) {
  for (int first = bvh.first_leaf, end = bvh.nodes_per_scene; end > 0;
       end = first, first = Bvh::parent(first)) {
    const int nodes = end - first;
    runner.for_each(primitives.scenes * nodes, [=] RK_LAMBDA(int task) {
      build_bvh_node(bvh, primitives, task / nodes, first + task % nodes);
    });
  }
}

}  // namespace rk::mvp
