// The clouds' trees on the CPU. Level 0 is the leaves; above them a branch holds the boxes of eight children.
#pragma once

#include "core/simd.h"
#include "pointops/op.h"

namespace rk::pointops::cpu {

constexpr int kFanBits = 3, kHighestLevel = 9;
static_assert(1 << kFanBits == kLanes);

// A node of this level spans 2^bits points.
constexpr int bits_at(int level) { return kLeafBits + kFanBits * level; }
static_assert(bits_at(kHighestLevel) >= 31);

// The level of a cloud's root, which is always a branch.
inline int root_level(int size) {
  int level = 1;
  while (runs_in(size, bits_at(level)) > 1) ++level;
  return level;
}

// Spare places hold Point::none().
struct Leaf {
  Vec3SoA<kLeafSize> at;
  uint32_t index[kLeafSize];

  Point point(int k) const { return {at.get(k), index[k]}; }
};

// A child with no usable point has an empty box.
struct Branch {
  Vec3SoA<kLanes> low, high;
  uint32_t lowest_index[kLanes];

  VFloat squared_gaps(const Float3& p) const { return squared_gap(low.lanes(), high.lanes(), p); }
};

// Arrays with an element for each leaf and for each branch: those of all clouds, or one cloud's part.
template <class OfLeaf, class OfBranch>
struct Levels {
  OfLeaf* leaves;
  OfBranch* branches[kHighestLevel + 1];  // from level 1 on

  static Levels take(Arena& arena, const Clouds& clouds) {
    Levels all = {arena.allocate<OfLeaf>(clouds.runs(kLeafBits))};
    for (int level = 1; level <= root_level(clouds.largest); ++level) {
      all.branches[level] = arena.allocate<OfBranch>(clouds.runs(bits_at(level)));
    }
    return all;
  }

  Levels of_cloud(const Clouds& clouds, int cloud) const {
    Levels own = {leaves + clouds.first_run(cloud, kLeafBits)};
    for (int level = 1; level <= root_level(clouds.rows(cloud).size); ++level) {
      own.branches[level] = branches[level] + clouds.first_run(cloud, bits_at(level));
    }
    return own;
  }
};

using Tree = Levels<Leaf, Branch>;

void build(int threads, const Input& input, const Tree& forest);

}  // namespace rk::pointops::cpu
