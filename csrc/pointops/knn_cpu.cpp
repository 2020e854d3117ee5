// Nearest neighbours on the CPU: each query walks its cloud's tree, nearest child first.
#include "pointops/exact_cpu.h"
// The rest follows it.
#include "pointops/tree_cpu.h"

namespace rk::pointops::cpu {
namespace {

// A walk finds up to this many. A larger k takes further walks, each for the keys after the last one found.
constexpr int kWalkSize = 128;
constexpr int kQueriesInTask = 256;

class Walk {
 public:
  // Finds the `size` least keys from `least` on.
  Walk(const Tree& tree, const Position& query, int size, Key least)
      : tree_(tree), query_(query), least_(least), size_(size) {}

  Key found(int slot) const { return slot < count_ ? best_[slot] : kNoNeighbour; }

  template <int Level>
  void visit(int node) {
    if constexpr (Level == 0) {
      scan(tree_.leaves[node]);
    } else {
      // No point of a child has a key under that of its box and its lowest index.
      const Branch& branch = tree_.branches[Level][node];
      const Floats gaps = branch.squared_gaps(query_);
      for (unsigned left = (1 << kLanes) - 1; (left &= lane_bits(gaps <= distance_of(worst_)));) {
        Key nearest = worst_;
        int child = -1;
        for_each_bit(left, [&](int k) {
          const Key key = near_key(gaps[k], branch.lowest_index[k]);
          child = key < nearest ? k : child, nearest = lesser(key, nearest);
        });
        if (child < 0) break;
        left &= ~(1u << child);
        visit<Level - 1>(node * kLanes + child);
      }
    }
  }

 private:
  void scan(const Leaf& leaf) {
    float squares[kLeafSize];
    unsigned near = 0;
    for (int first = 0; first < kLeafSize; first += kLanes) {
      const Floats squared = squared_distance(leaf.at.lanes(first), query_);
      store(squares + first, squared);
      near |= lane_bits(squared <= distance_of(worst_)) << first;
    }
    for_each_bit(near, [&](int k) {
      const Key key = near_key(squares[k], leaf.index[k]);
      if (key < worst_ && key >= least_) insert(key);
    });
  }

  void insert(Key key) {
    int slot = count_ < size_ ? count_++ : size_ - 1;
    for (; slot > 0 && best_[slot - 1] > key; --slot) best_[slot] = best_[slot - 1];
    best_[slot] = key;
    if (count_ == size_) worst_ = best_[size_ - 1];
  }

  const Tree& tree_;
  const Position query_;
  const Key least_;
  const int size_;
  int count_ = 0;
  Key worst_ = kNoNeighbour, best_[kWalkSize];
};

void answer(const Knn& op, const Tree& tree, int cloud, const Point& query) {
  const int size = op.points.clouds.rows(cloud).size;
  Key last = size > 0 && query.usable() ? 0 : kNoNeighbour;
  for (int done = 0; done < op.k; done += lesser(kWalkSize, op.k - done)) {
    const int wanted = lesser(kWalkSize, op.k - done);
    Walk walk(tree, query.at, wanted, done ? last + 1 : 0);
    if (last != kNoNeighbour) {
      with_level<kHighestLevel>(root_level(size), [&](auto level) { walk.visit<level()>(0); });
    }
    for (int slot = 0; slot < wanted; ++slot)
      op.write(cloud, query.index, done + slot, last = walk.found(slot));
  }
}

}  // namespace

size_t knn(const Device& device, const Knn& op, void* workspace) {
  Arena arena(workspace);
  const Tree forest = Tree::take(arena, op.points.clouds);
  if (!workspace) return arena.used();
  build(device.threads, op.points, forest);

  const Clouds& queries = op.queries.clouds;
  parallel_ranges(device.threads, queries.total, kQueriesInTask, [&](int row, int end) {
    keep_subnormals();
    while (row < end) {
      const int cloud = queries.owner(row);
      const Rows rows = queries.rows(cloud);
      const Tree tree = forest.of_cloud(op.points.clouds, cloud);
      for (; row < lesser(end, rows.end()); ++row) {
        // The points themselves are asked in the tree's order, which keeps it in the cache.
        const auto own = [&] {
          const Leaf& leaf = tree.leaves[(row - rows.begin) / kLeafSize];
          const int k = (row - rows.begin) % kLeafSize;
          return Point{leaf.at.get(k), leaf.index[k]};
        };
        answer(op, tree, cloud, op.of_itself ? own() : Point::read(op.queries.positions, row));
      }
    }
  });
  return arena.used();
}

}  // namespace rk::pointops::cpu
