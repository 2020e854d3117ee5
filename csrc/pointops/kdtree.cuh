// The clouds' trees on the GPU. Level 0 is the leaves. A node has 32 children, or points: one for each lane.
#pragma once

#include "core/launch.cuh"
#include "pointops/op.h"

namespace rk::pointops::cuda {

constexpr int kHighestLevel = 5;
static_assert(kLeafSize == kWarpSize);

// A node of this level spans 2^bits points.
RK_HD constexpr int bits_at(int level) { return kLeafBits * (level + 1); }
static_assert(bits_at(kHighestLevel + 1) >= 31);

// The lowest level at which a cloud has at most that many nodes.
RK_HD int level_with(int nodes, int size) {
  int level = 0;
  while (runs_in(size, bits_at(level)) > nodes) ++level;
  return level;
}

// A node with no usable point has an empty box.
struct alignas(16) Node {
  Float3 low;
  uint32_t lowest_index;
  Float3 high;
  uint32_t unused;

  __device__ static Node none() {
    return {{kInfinity, kInfinity, kInfinity}, kNone, {-kInfinity, -kInfinity, -kInfinity}};
  }
  __device__ float squared_gap(const Float3& p) const { return pointops::squared_gap(low, high, p); }
};

// Reads 16 bytes at a time, from memory that no thread of the kernel writes.
template <class T>
__device__ T read_only(const T* from) {
  uint4 parts[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (int k = 0; k < sizeof(T) / sizeof(uint4); ++k)
    parts[k] = __ldg(reinterpret_cast<const uint4*>(from) + k);
  T value;
  memcpy(&value, parts, sizeof value);
  return value;
}

struct Split;

struct Forest {
  Clouds clouds;
  int top;        // the highest level, where no cloud has more than 32 nodes
  Point* points;  // each cloud's, in the order of its tree
  Node* nodes[kHighestLevel + 1];
  Point* spare_points;  // these two serve only the building
  Split* splits;

  Forest(Arena& arena, const Clouds& clouds);
  void build(const Stream& stream, const float* positions) const;
};

// One cloud's part of a forest.
struct Tree {
  const Forest& forest;
  int cloud;
  Rows rows;

  __device__ Tree(const Forest& forest, int cloud)
      : forest(forest), cloud(cloud), rows(forest.clouds.rows(cloud)) {}

  __device__ int count(int level) const { return runs_in(rows.size, bits_at(level)); }
  // Where a node stands among those of all clouds, as in Clouds::first_run.
  __device__ int place(int level, int node) const {
    return int(int64_t(rows.begin) >> bits_at(level)) + cloud + node;
  }

  __device__ Node node(int level, int node) const {
    return node < count(level) ? read_only(forest.nodes[level] + place(level, node)) : Node::none();
  }
  __device__ Point point(int k) const {
    return k < rows.size ? read_only(forest.points + rows.begin + k) : Point::none();
  }
};

}  // namespace rk::pointops::cuda
