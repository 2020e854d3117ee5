// A hierarchy over each scene's boxes.
//
// The boxes are put in the order of a Hilbert curve, and each node has the next eight of the level below. So
// there are no links: the children of node n are 8 n + 1 to 8 n + 8. The order affects only the speed.
#pragma once

#include "mvp/math.h"

namespace rk::mvp {

constexpr int kFanBits = 3, kFan = 1 << kFanBits, kMaxLevels = 8;
static_assert(kMaxBoxes == 1 << kFanBits * kMaxLevels);

// Along the world's axes.
struct alignas(16) Bounds {
  float center[4], half[4];  // a node with no usable box has a half-size of -inf
};

struct Tree {
  int count;             // of each scene's boxes
  int first_bottom = 0;  // the nodes from here on have boxes for children
  int nodes_per_scene;
  Pose* poses;  // that of a box which is not usable is NaN
  int* order;
  Bounds* nodes;

  Tree(Arena& arena, const Boxes& boxes) : count(boxes.count) {
    for (int reach = kFan; reach < count; reach *= kFan) first_bottom = first_child(first_bottom);
    nodes_per_scene = first_bottom + vmax(ceil_div(count, kFan), 1);
    poses = arena.allocate<Pose>(boxes.total()), order = arena.allocate<int>(boxes.total());
    nodes = arena.allocate<Bounds>(size_t(boxes.scenes) * nodes_per_scene);
  }

  RK_HD static int first_child(int node) { return node * kFan + 1; }
  RK_HD static int parent(int node) { return (node - 1) >> kFanBits; }

  RK_HD bool is_bottom(int node) const { return node >= first_bottom; }

  // The k-th child of a node, which is a box if the node is at the bottom. Negative if there is none.
  RK_HD int child_node(int node, int k) const {
    return first_child(node) + k < nodes_per_scene ? first_child(node) + k : -1;
  }
  RK_HD int child_box(int scene, int node, int k) const {
    const int leaf = (node - first_bottom) * kFan + k;
    return leaf < count ? order[scene * count + leaf] : -1;
  }

  RK_HD Bounds& bounds(int scene, int node) const { return nodes[size_t(scene) * nodes_per_scene + node]; }
};

}  // namespace rk::mvp
