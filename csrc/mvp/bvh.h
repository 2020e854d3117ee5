// The bounding volume hierarchy (BVH) over each scene's primitives. See bvh_build.h and traversal.h.
//
// The primitives are sorted along a Hilbert curve, and each node takes the next eight of the level below. So
// the tree is implicit: the children of node n are 8 n + 1 to 8 n + 8. The order affects only the speed.
#pragma once

#include "mvp/math.h"

namespace rk::mvp {

constexpr int kBvhWidthBits = 3, kBvhWidth = 1 << kBvhWidthBits, kMaxBvhDepth = 8;
static_assert(kMaxPrimitives == 1 << kBvhWidthBits * kMaxBvhDepth);

// A node's world-space AABB, as a centre and a half-size.
struct alignas(16) NodeBounds {
  float center[4], half[4];  // a node with no valid primitive has a half-size of -inf
};

struct Bvh {
  int count;           // primitives in each scene
  int first_leaf = 0;  // the nodes from here on are leaves, whose children are primitives
  int nodes_per_scene;
  Pose* poses;  // an invalid primitive's has a NaN position
  int* order;   // the primitives' indices, in Hilbert order
  NodeBounds* nodes;

  Bvh(Arena& arena, const Primitives& primitives) : count(primitives.count) {
    for (int capacity = kBvhWidth; capacity < count; capacity *= kBvhWidth)
      first_leaf = first_child(first_leaf);
    nodes_per_scene = first_leaf + vmax(ceil_div(count, kBvhWidth), 1);
    poses = arena.allocate<Pose>(primitives.total()), order = arena.allocate<int>(primitives.total());
    nodes = arena.allocate<NodeBounds>(size_t(primitives.scenes) * nodes_per_scene);
  }

  RK_HD static int first_child(int node) { return node * kBvhWidth + 1; }
  RK_HD static int parent(int node) { return (node - 1) >> kBvhWidthBits; }

  RK_HD bool is_leaf(int node) const { return node >= first_leaf; }

  // The k-th child of an inner node, and the k-th primitive of a leaf. Negative if there is none.
  RK_HD int child_node(int node, int k) const {
    return first_child(node) + k < nodes_per_scene ? first_child(node) + k : -1;
  }
  RK_HD int child_primitive(int scene, int node, int k) const {
    const int slot = (node - first_leaf) * kBvhWidth + k;
    return slot < count ? order[scene * count + slot] : -1;
  }

  RK_HD NodeBounds& bounds(int scene, int node) const {
    return nodes[size_t(scene) * nodes_per_scene + node];
  }
};

}  // namespace rk::mvp
