// The k-d tree build on the CPU: quickselect orders the points in the leaves' own memory, and then the AABBs
// are computed bottom-up.
#include "pointops/kdtree_cpu.h"

#include <algorithm>
#include <vector>

#include "core/threads.h"

namespace rk::pointops::cpu {
namespace {

// A node of up to this many points is one task, with its whole subtree.
constexpr int kTaskSize = 1 << 13;
constexpr int kAxisSamples = 32, kLeavesPerTask = 256;

// A point during the build. As sort keys its coordinates are totally ordered, with NaN last.
struct alignas(16) Record {
  uint32_t keys[3], index;

  static Record from_point(const Point& p) {
    return {
        {float_to_sort_key(p.position.x), float_to_sort_key(p.position.y), float_to_sort_key(p.position.z)},
        p.index};
  }
  Point point() const {
    return {{sort_key_to_float(keys[0]), sort_key_to_float(keys[1]), sort_key_to_float(keys[2])}, index};
  }
  // The sort key along an axis. No two are equal, so duplicate points split as well as any others, and into
  // runs of their indices.
  uint64_t sort_key(int axis) const { return uint64_t(keys[axis]) << 32 | index; }
};
static_assert(sizeof(Leaf) == kLeafSize * sizeof(Record));

struct NodeBounds {
  Float3 low = {kInfinity, kInfinity, kInfinity}, high = {-kInfinity, -kInfinity, -kInfinity};
  uint32_t min_index = kNoIndex;

  void add(const Float3& from, const Float3& to, uint32_t index) {
    low = {vmin(from.x, low.x), vmin(from.y, low.y), vmin(from.z, low.z)};
    high = {vmax(to.x, high.x), vmax(to.y, high.y), vmax(to.z, high.z)};
    min_index = vmin(index, min_index);
  }
  void add(const Point& point) {
    add(point.position, point.position, point.valid() ? point.index : kNoIndex);
  }
};

// Moves the records under the pivot to the front, with no branch to mispredict, and returns their end.
Record* partition(Record* first, Record* last, int axis, uint64_t pivot) {
  Record* front = first;
  for (Record* next = first; next < last; ++next) {
    const bool under = next->sort_key(axis) < pivot;
    std::swap(*front, *next);
    front += under;
  }
  return front;
}

// Moves the records with the lowest keys before `middle`. Only an input made against the pivots would use up
// the rounds, and std::nth_element finishes what is left.
void quickselect(Record* first, Record* middle, Record* last, int axis) {
  constexpr int kMaxRounds = 48;
  for (int round = 0; round < kMaxRounds && first < middle && middle < last && last - first > 2; ++round) {
    const ptrdiff_t size = last - first;
    const uint64_t a = first[size / 4].sort_key(axis), b = first[size / 2].sort_key(axis);
    const uint64_t c = last[-1 - size / 4].sort_key(axis);
    Record* cut = partition(first, last, axis, clamp(c, vmin(a, b), vmax(a, b)));
    (cut <= middle ? first : last) = cut;
  }
  if (first < middle && middle < last) {
    std::nth_element(first, middle, last, [axis](const Record& a, const Record& b) {
      return a.sort_key(axis) < b.sort_key(axis);
    });
  }
}

struct Node {
  Record* cloud;
  RowRange rows;

  void split() const {
    NodeBounds bounds;
    for (int k = 0; k < kAxisSamples; ++k) bounds.add(cloud[rows.sample(k)].point());
    quickselect(cloud + rows.begin, cloud + rows.upper().begin, cloud + rows.end(),
                widest_axis(bounds.low, bounds.high));
  }

  void split_into_leaves() const {
    for (int span = kTaskSize; span > kLeafSize; span /= 2) {
      for (int offset = 0; offset + span / 2 < rows.size; offset += span) {
        Node{cloud, {rows.begin + offset, vmin(span, rows.size - offset)}}.split();
      }
    }
  }
};

void split_nodes(int threads, std::vector<Node> nodes) {
  while (!nodes.empty()) {
    parallel_for(threads, int(nodes.size()), [&](int task) {
      const Node& node = nodes[task];
      node.rows.size > kTaskSize ? node.split() : node.split_into_leaves();
    });
    std::vector<Node> children;
    for (const auto& [cloud, rows] : nodes) {
      if (rows.size > kTaskSize)
        children.insert(children.end(), {{cloud, rows.lower()}, {cloud, rows.upper()}});
    }
    nodes = std::move(children);
  }
}

// Calls visit(cloud, node) for each node of a level, in the clouds that reach that level.
template <class Visit>
void for_each_node(int threads, const Clouds& clouds, int level, const Visit& visit) {
  const int bits = level_bits(level);
  parallel_ranges(
      threads, clouds.runs(bits), vmax(kLeavesPerTask >> kBranchBits * level, 1), [&](int begin, int end) {
        for (int run = begin; run < end; ++run) {
          const int cloud = clouds.cloud_of_run(run, bits), node = run - clouds.first_run(cloud, bits);
          const int size = clouds.rows(cloud).size;
          if (node < num_runs(size, bits) && level <= root_level(size)) visit(cloud, node);
        }
      });
}

void transpose_to_soa(Leaf& leaf) {
  Record records[kLeafSize];
  std::memcpy(records, &leaf, sizeof leaf);
  for (int k = 0; k < kLeafSize; ++k)
    leaf.position.set(k, records[k].point().position), leaf.index[k] = records[k].index;
}

NodeBounds node_bounds(const KdTree& tree, int level, int node) {
  NodeBounds bounds;
  if (level == 0) {
    const Leaf& leaf = tree.leaves[node];
    for (int k = 0; k < kLeafSize; ++k) bounds.add(leaf.point(k));
  } else {
    const Branch& branch = tree.branches[level][node];
    for (int k = 0; k < kLanes; ++k) bounds.add(branch.low.get(k), branch.high.get(k), branch.min_index[k]);
  }
  return bounds;
}

void fill_branch(const KdTree& tree, int size, int level, int node) {
  Branch& branch = tree.branches[level][node];
  for (int k = 0; k < kLanes; ++k) {
    const int child = node * kLanes + k;
    const bool exists = child < num_runs(size, level_bits(level - 1));
    if (exists && level == 1) transpose_to_soa(tree.leaves[child]);
    const NodeBounds bounds = exists ? node_bounds(tree, level - 1, child) : NodeBounds{};
    branch.low.set(k, bounds.low), branch.high.set(k, bounds.high);
    branch.min_index[k] = bounds.min_index;
  }
}

}  // namespace

void build_kdtrees(int threads, const PointClouds& input, const KdTree& forest) {
  const Clouds& clouds = input.clouds;
  const auto cloud_records = [&](int cloud) {
    return reinterpret_cast<Record*>(forest.leaves + clouds.first_run(cloud, kLeafBits));
  };
  for_each_node(threads, clouds, 0, [&](int cloud, int leaf) {
    const RowRange rows = clouds.rows(cloud);
    for (int k = leaf * kLeafSize; k < (leaf + 1) * kLeafSize; ++k) {
      cloud_records(cloud)[k] =
          Record::from_point(k < rows.size ? Point::read(input.positions, rows.begin + k) : Point::none());
    }
  });

  std::vector<Node> roots;
  for (int cloud = 0; cloud < clouds.count; ++cloud) {
    if (const int size = clouds.rows(cloud).size; size > kLeafSize)
      roots.push_back({cloud_records(cloud), {0, size}});
  }
  split_nodes(threads, std::move(roots));

  for (int level = 1; level <= root_level(clouds.max_size); ++level) {
    for_each_node(threads, clouds, level, [&](int cloud, int node) {
      fill_branch(forest.for_cloud(clouds, cloud), clouds.rows(cloud).size, level, node);
    });
  }
}

}  // namespace rk::pointops::cpu
