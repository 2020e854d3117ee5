// Building the trees: find where each scene's boxes lie, key them, sort them, and bound them level by level.
#pragma once

#include "core/radix_sort.h"
#include "core/runner.h"
#include "mvp/bvh.h"

namespace rk::mvp {

// Corners along the world's axes.
struct Extent {
  Float4 low = broadcast4(INFINITY), high = broadcast4(-INFINITY);

  RK_HD bool present() const { return low[0] <= high[0]; }
  RK_HD void add(Float4 center, Float4 half) {
    low = vmin(center - half, low), high = vmax(center + half, high);
  }
  RK_HD void add(const Extent& other) { low = vmin(other.low, low), high = vmax(other.high, high); }

  // Wider by more than rounding can hide.
  RK_HD Bounds bounds() const {
    if (!present()) return {{}, {-INFINITY, -INFINITY, -INFINITY}};
    const Float4 center = (low + high) * 0.5f, half = (high - low) * 0.5f + (vabs(low) + vabs(high)) * 1e-6f;
    return {{center[0], center[1], center[2]}, {half[0], half[1], half[2]}};
  }
};

struct RawBox {
  Float3 position, inverse_scale;
  Mat33<float> rotation;

  RK_HD RawBox(const Boxes& boxes, size_t box)
      : position(load3(boxes.positions + 3 * box)), inverse_scale(load3(boxes.inverse_scales + 3 * box)) {
    const float* r = boxes.rotations + 9 * box;
    rotation = {load3(r), load3(r + 3), load3(r + 6)};
  }

  RK_HD Pose pose() const {
    const Float3 x = rotation.x * inverse_scale, y = rotation.y * inverse_scale,
                 z = rotation.z * inverse_scale;
    return {{{x.x, x.y, x.z, position.x}, {y.x, y.y, y.z, position.y}, {z.x, z.y, z.z, position.z}}};
  }

  // x - p = R⁻ᵀ (y / s), and the rows of R⁻ᵀ are cross products of those of R, over the determinant.
  // A box that is singular, or not finite, has no extent.
  RK_HD Extent extent() const {
    constexpr float kFurthest = 1e18f;
    const auto& [a, b, c] = rotation;
    const Float4 reach = vmin(vabs(1.f / to_float4(inverse_scale, 1.f)), broadcast4(kFurthest));
    const auto along = [&](const Float3& row) { return sum_xyz(vabs(to_float4(row)) * reach); };
    const Float4 half = Float4{along(cross(b, c)), along(cross(c, a)), along(cross(a, b)), 0.f} *
                        (1.f / vabs(dot(a, cross(b, c))));
    const bool bounded = inverse_scale.x != 0.f && inverse_scale.y != 0.f && inverse_scale.z != 0.f;
    const bool usable = bounded && is_finite(sum_xyz(half + to_float4(inverse_scale))) &&
                        sum_xyz(vabs(to_float4(position))) < kFurthest;
    Extent own;
    if (usable) own.add(to_float4(position), half);
    return own;
  }
};

// The place along a Hilbert curve of a cell with `bits` to an axis, by Skilling's transform (2004).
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

// The sort's keys. The curve spans the bulk of the boxes, as a sample shows it, and the rest are drawn in
// towards it. So a stray box far away does not squeeze all the others into one cell.
class Keys {
 public:
  Keys(Arena& arena, const Boxes& boxes)
      : boxes_(boxes),
        scene_bits_(std::bit_width(unsigned(vmax(boxes.scenes - 1, 0)))),
        axis_bits_(
            vmin(int(std::bit_width(unsigned(boxes.count))) / 2 + 1, vmin(kMaxBits, (31 - scene_bits_) / 3))),
        bulks_(arena.allocate<Bulk>(boxes.scenes)) {}

  int bits() const { return scene_bits_ + 3 * axis_bits_; }

  // Each sampled coordinate finds its rank among the others.
  template <class Runner>
  void survey(const Runner& runner) const {
    const Keys keys = *this;
    runner.for_each(boxes_.scenes * 3 * kSamples, [keys] RK_LAMBDA(int task) {
      const int own = task % kSamples, axis = task / kSamples % 3, scene = task / kSamples / 3;
      const float value = keys.sample(scene, axis, own);
      int rank = 0;
      for (int k = 0; k < kSamples; ++k) {
        const float other = keys.sample(scene, axis, k);
        rank += other < value || (other == value && k < own);
      }
      if (rank == kFringe) keys.bulks_[scene].low[axis] = value;
      if (rank == kSamples - 1 - kFringe) keys.bulks_[scene].high[axis] = value;
    });
  }

  RK_HD uint32_t of(int box) const {
    const int scene = box / boxes_.count;
    const Float4 low = to_float4(load3(bulks_[scene].low)), high = to_float4(load3(bulks_[scene].high)),
                 size = high - low;
    const float width = vmax(vmax(size[0], size[1]), size[2]), cells = 1 << axis_bits_;
    const Float4 offset = to_float4(load3(boxes_.positions + size_t(3) * box)) - (low + high) * 0.5f;
    const Float4 drawn_in = offset * (1.f / (vabs(offset) + width));
    const Int4 cell =
        truncate_to_int4(clamp((drawn_in + 1.f) * (cells / 2), Float4{}, broadcast4(cells - 1)));
    return uint32_t(scene) << 3 * axis_bits_ | hilbert_key(cell[0], cell[1], cell[2], axis_bits_);
  }

  RK_HD float sample(int scene, int axis, int k) const {
    const size_t box = size_t(scene) * boxes_.count + golden_ratio_sample(k, boxes_.count);
    const float value = boxes_.positions[3 * box + axis];
    return is_finite(value) ? value : 0.f;
  }

 private:
  static constexpr int kSamples = 32, kFringe = 3, kMaxBits = 10;

  struct Bulk {
    float low[3], high[3];
  };

  Boxes boxes_;
  int scene_bits_, axis_bits_;
  Bulk* bulks_;
};

// At the bottom it also stores the boxes' poses.
RK_HD void bound_node(const Tree& tree, const Boxes& boxes, int scene, int node) {
  Extent all;
  for (int k = 0; k < kFan; ++k) {
    if (!tree.is_bottom(node)) {
      if (const int child = tree.child_node(node, k); child >= 0) {
        const Bounds& bounds = tree.bounds(scene, child);
        all.add(to_float4(load3(bounds.center)), to_float4(load3(bounds.half)));
      }
    } else if (const int box = tree.child_box(scene, node, k); box >= 0) {
      RawBox raw(boxes, box);
      const Extent extent = raw.extent();
      if (!extent.present()) raw.position.x = NAN;
      all.add(extent), tree.poses[box] = raw.pose();
    }
  }
  tree.bounds(scene, node) = all.bounds();
}

// Once `tree.order` is sorted.
template <class Runner>
void bound_levels(const Runner& runner, const Tree& tree, const Boxes& boxes) {
  for (int first = tree.first_bottom, end = tree.nodes_per_scene; end > 0;
       end = first, first = Tree::parent(first)) {
    const int nodes = end - first;
    runner.for_each(boxes.scenes * nodes,
                    [=] RK_LAMBDA(int task) { bound_node(tree, boxes, task / nodes, first + task % nodes); });
  }
}

}  // namespace rk::mvp
