// The clouds' k-d trees on the CPU. Level 0 is the leaves; a branch above holds eight children's AABBs.
#pragma once

#include "core/simd.h"
#include "pointops/op.h"

namespace rk::pointops::cpu {

constexpr int kBranchBits = 3, kMaxLevel = 9;
static_assert(1 << kBranchBits == kLanes);

// A node of this level spans 2^bits points.
constexpr int level_bits(int level) { return kLeafBits + kBranchBits * level; }
static_assert(level_bits(kMaxLevel) >= 31);

// The level of a cloud's root, which is always a branch.
inline int root_level(int size) {
  int level = 1;
  while (num_runs(size, level_bits(level)) > 1) ++level;
  return level;
}

// A leaf's points, as a structure of arrays. Spare slots hold Point::none().
struct Leaf {
  Vec3SoA<kLeafSize> position;
  uint32_t index[kLeafSize];

  Point point(int k) const { return {position.get(k), index[k]}; }
};

// The children's AABBs and lowest indices. A child with no valid point has an empty AABB.
struct Branch {
  Vec3SoA<kLanes> low, high;
  uint32_t min_index[kLanes];

  VFloat squared_distances_to_boxes(const Float3& p) const {
    return squared_distance_to_box(low.lanes(), high.lanes(), p);
  }
};

// Arrays with an element for each leaf and for each branch: those of all clouds, or one cloud's part.
template <class LeafData, class BranchData>
struct Levels {
  LeafData* leaves;
  BranchData* branches[kMaxLevel + 1];  // from level 1 on

  static Levels allocate(Arena& arena, const Clouds& clouds) {
    Levels all = {arena.allocate<LeafData>(clouds.runs(kLeafBits))};
    for (int level = 1; level <= root_level(clouds.max_size); ++level) {
      all.branches[level] = arena.allocate<BranchData>(clouds.runs(level_bits(level)));
    }
    return all;
  }

  Levels for_cloud(const Clouds& clouds, int cloud) const {
    Levels own = {leaves + clouds.first_run(cloud, kLeafBits)};
    for (int level = 1; level <= root_level(clouds.rows(cloud).size); ++level) {
      own.branches[level] = branches[level] + clouds.first_run(cloud, level_bits(level));
    }
    return own;
  }
};

using KdTree = Levels<Leaf, Branch>;

void build_kdtrees(int threads, const PointClouds& input, const KdTree& forest);

}  // namespace rk::pointops::cpu
