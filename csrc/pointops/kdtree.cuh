// The clouds' k-d trees on the GPU. Level 0 is the leaves. A node has 32 children or points, one to a lane.
#pragma once

#include "core/launch.cuh"
#include "pointops/op.h"

namespace rk::pointops::cuda {

constexpr int kMaxLevel = 5;
static_assert(kLeafSize == kWarpSize);

// A node of this level spans 2^bits points.
RK_HD constexpr int level_bits(int level) { return kLeafBits * (level + 1); }
static_assert(level_bits(kMaxLevel + 1) >= 31);

// The lowest level at which a cloud has at most that many nodes.
RK_HD int lowest_level_with_at_most(int nodes, int size) {
  int level = 0;
  while (num_runs(size, level_bits(level)) > nodes) ++level;
  return level;
}

// A node's AABB and the lowest index of its points. With no valid point the AABB is empty.
struct alignas(16) Node {
  Float3 low;
  uint32_t min_index;
  Float3 high;
  uint32_t unused;

  __device__ static Node none() {
    return {{kInfinity, kInfinity, kInfinity}, kNoIndex, {-kInfinity, -kInfinity, -kInfinity}};
  }
  __device__ float squared_distance_to_box(const Float3& p) const {
    return pointops::squared_distance_to_box(low, high, p);
  }
};

// Loads through the read-only cache, 16 bytes at a time. No thread of the kernel may write the memory.
template <class T>
__device__ T load_read_only(const T* from) {
  uint4 parts[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (int k = 0; k < sizeof(T) / sizeof(uint4); ++k)
    parts[k] = __ldg(reinterpret_cast<const uint4*>(from) + k);
  T value;
  memcpy(&value, parts, sizeof value);
  return value;
}

struct Split;

// The k-d trees of all the clouds.
struct KdForest {
  Clouds clouds;
  int top;        // the highest level, where no cloud has more than 32 nodes
  Point* points;  // each cloud's, in the order of its tree
  Node* nodes[kMaxLevel + 1];
  Point* scratch_points;  // these two serve only the build
  Split* splits;

  KdForest(Arena& arena, const Clouds& clouds);
  void build(const Stream& stream, const float* positions) const;
};

// One cloud's k-d tree within a forest.
struct KdTree {
  const KdForest& forest;
  int cloud;
  RowRange rows;

  __device__ KdTree(const KdForest& forest, int cloud)
      : forest(forest), cloud(cloud), rows(forest.clouds.rows(cloud)) {}

  __device__ int count(int level) const { return num_runs(rows.size, level_bits(level)); }
  // A node's index among those of all clouds, as in Clouds::first_run.
  __device__ int node_index(int level, int node) const {
    return int(int64_t(rows.begin) >> level_bits(level)) + cloud + node;
  }

  __device__ Node node(int level, int node) const {
    return node < count(level) ? load_read_only(forest.nodes[level] + node_index(level, node)) : Node::none();
  }
  __device__ Point point(int k) const {
    return k < rows.size ? load_read_only(forest.points + rows.begin + k) : Point::none();
  }
};

}  // namespace rk::pointops::cuda
