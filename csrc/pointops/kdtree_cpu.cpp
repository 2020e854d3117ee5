// Building the trees: the points are put in order in the leaves' own memory, and then the boxes are found.
#include "pointops/kdtree_cpu.h"

#include <algorithm>
#include <vector>

#include "core/threads.h"

namespace rk::pointops::cpu {
namespace {

// A node of up to this many points is one task, with all below it.
constexpr int kTaskSize = 1 << 13;
constexpr int kAxisSamples = 32, kLeavesInTask = 256;

// A point while it is put in order. As keys its coordinates always compare, and NaN comes last.
struct alignas(16) Record {
  uint32_t keys[3], index;

  static Record of(const Point& p) {
    return {{float_to_sort_key(p.at.x), float_to_sort_key(p.at.y), float_to_sort_key(p.at.z)}, p.index};
  }
  Point point() const {
    return {{ordered_value(keys[0]), ordered_value(keys[1]), ordered_value(keys[2])}, index};
  }
  // No two are equal, so copies of one point split as well as any others, and into runs of their indices.
  uint64_t rank(int axis) const { return uint64_t(keys[axis]) << 32 | index; }
};
static_assert(sizeof(Leaf) == kLeafSize * sizeof(Record));

struct Bounds {
  Float3 low = {kInfinity, kInfinity, kInfinity}, high = {-kInfinity, -kInfinity, -kInfinity};
  uint32_t lowest_index = kNone;

  void add(const Float3& from, const Float3& to, uint32_t index) {
    low = {vmin(from.x, low.x), vmin(from.y, low.y), vmin(from.z, low.z)};
    high = {vmax(to.x, high.x), vmax(to.y, high.y), vmax(to.z, high.z)};
    lowest_index = vmin(index, lowest_index);
  }
  void add(const Point& point) { add(point.at, point.at, point.usable() ? point.index : kNone); }
};

// Moves the records under the pivot to the front, with no branch to mispredict, and returns their end.
Record* partition(Record* first, Record* last, int axis, uint64_t pivot) {
  Record* front = first;
  for (Record* next = first; next < last; ++next) {
    const bool under = next->rank(axis) < pivot;
    std::swap(*front, *next);
    front += under;
  }
  return front;
}

// Puts the records that rank lowest before `middle`. Quickselect gets a number of rounds that only an input
// made against its pivots would use up.
void select(Record* first, Record* middle, Record* last, int axis) {
  constexpr int kRounds = 48;
  for (int round = 0; round < kRounds && first < middle && middle < last && last - first > 2; ++round) {
    const ptrdiff_t size = last - first;
    const uint64_t a = first[size / 4].rank(axis), b = first[size / 2].rank(axis);
    const uint64_t c = last[-1 - size / 4].rank(axis);
    Record* cut = partition(first, last, axis, clamp(c, vmin(a, b), vmax(a, b)));
    (cut <= middle ? first : last) = cut;
  }
  if (first < middle && middle < last) {
    std::nth_element(first, middle, last,
                     [axis](const Record& a, const Record& b) { return a.rank(axis) < b.rank(axis); });
  }
}

struct Node {
  Record* cloud;
  Rows rows;

  void split() const {
    Bounds bounds;
    for (int k = 0; k < kAxisSamples; ++k) bounds.add(cloud[rows.sample(k)].point());
    select(cloud + rows.begin, cloud + rows.upper().begin, cloud + rows.end(),
           widest_axis(bounds.low, bounds.high));
  }

  void split_into_leaves() const {
    for (int span = kTaskSize; span > kLeafSize; span /= 2) {
      for (int skipped = 0; skipped + span / 2 < rows.size; skipped += span) {
        Node{cloud, {rows.begin + skipped, vmin(span, rows.size - skipped)}}.split();
      }
    }
  }
};

void put_in_order(int threads, std::vector<Node> nodes) {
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
  const int bits = bits_at(level);
  parallel_ranges(
      threads, clouds.runs(bits), vmax(kLeavesInTask >> kFanBits * level, 1), [&](int begin, int end) {
        for (int run = begin; run < end; ++run) {
          const int cloud = clouds.run_owner(run, bits), node = run - clouds.first_run(cloud, bits);
          const int size = clouds.rows(cloud).size;
          if (node < runs_in(size, bits) && level <= root_level(size)) visit(cloud, node);
        }
      });
}

void turn_into_columns(Leaf& leaf) {
  Record records[kLeafSize];
  std::memcpy(records, &leaf, sizeof leaf);
  for (int k = 0; k < kLeafSize; ++k) leaf.at.set(k, records[k].point().at), leaf.index[k] = records[k].index;
}

Bounds bounds_of(const Tree& tree, int level, int node) {
  Bounds bounds;
  if (level == 0) {
    const Leaf& leaf = tree.leaves[node];
    for (int k = 0; k < kLeafSize; ++k) bounds.add(leaf.point(k));
  } else {
    const Branch& branch = tree.branches[level][node];
    for (int k = 0; k < kLanes; ++k)
      bounds.add(branch.low.get(k), branch.high.get(k), branch.lowest_index[k]);
  }
  return bounds;
}

void fill_branch(const Tree& tree, int size, int level, int node) {
  Branch& branch = tree.branches[level][node];
  for (int k = 0; k < kLanes; ++k) {
    const int child = node * kLanes + k;
    const bool exists = child < runs_in(size, bits_at(level - 1));
    if (exists && level == 1) turn_into_columns(tree.leaves[child]);
    const Bounds bounds = exists ? bounds_of(tree, level - 1, child) : Bounds{};
    branch.low.set(k, bounds.low), branch.high.set(k, bounds.high);
    branch.lowest_index[k] = bounds.lowest_index;
  }
}

}  // namespace

void build(int threads, const Input& input, const Tree& forest) {
  const Clouds& clouds = input.clouds;
  const auto records_of = [&](int cloud) {
    return reinterpret_cast<Record*>(forest.leaves + clouds.first_run(cloud, kLeafBits));
  };
  for_each_node(threads, clouds, 0, [&](int cloud, int leaf) {
    const Rows rows = clouds.rows(cloud);
    for (int k = leaf * kLeafSize; k < (leaf + 1) * kLeafSize; ++k) {
      records_of(cloud)[k] =
          Record::of(k < rows.size ? Point::read(input.positions, rows.begin + k) : Point::none());
    }
  });

  std::vector<Node> roots;
  for (int cloud = 0; cloud < clouds.count; ++cloud) {
    if (const int size = clouds.rows(cloud).size; size > kLeafSize)
      roots.push_back({records_of(cloud), {0, size}});
  }
  put_in_order(threads, std::move(roots));

  for (int level = 1; level <= root_level(clouds.largest); ++level) {
    for_each_node(threads, clouds, level, [&](int cloud, int node) {
      fill_branch(forest.of_cloud(clouds, cloud), clouds.rows(cloud).size, level, node);
    });
  }
}

}  // namespace rk::pointops::cpu
