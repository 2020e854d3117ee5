// Nearest neighbours on the CPU: each query walks its cloud's tree, nearest child first. Queries are
// asked in the order of a tree of their own, which keeps what they need in the cache.
#include "pointops/exact_cpu.h"
#include "pointops/kdtree_cpu.h"

namespace rk::pointops {

using namespace cpu;

namespace {

// A walk finds up to this many. A larger k takes further walks, each for the keys after the last one found.
constexpr int kWalkSize = 128;
constexpr int kQueriesInTask = 256;

// The least keys so far, in order. An insertion has no branch to mispredict: each slot takes the new key,
// held between its own and the one before. A key's bits, read as a double, order as it does, and doubles have
// vector minima. Consecutive slots lie in consecutive vectors, so only the first vector needs a shuffle.
class Ranking {
 public:
  explicit Ranking(int size) : vectors_(ceil_div(size, kWidth)) {
    std::fill_n(keys_, vectors_, Doubles{} + std::bit_cast<double>(kNoNeighbor));
  }

  // Where a slot is, for key_at().
  int place(int slot) const { return slot % vectors_ * kWidth + slot / vectors_; }
  Key key_at(int place) const {
    return std::bit_cast<Key>(keys_[unsigned(place) / kWidth][unsigned(place) % kWidth]);
  }

  void insert(Key key) {
    const double bits = std::bit_cast<double>(key);
    const Doubles added = {bits, bits, bits, bits}, last = keys_[vectors_ - 1];
    Doubles before = {0, last[0], last[1], last[2]};
    for (int k = 0; k < vectors_; ++k) {
      const Doubles own = keys_[k];
      keys_[k] = vmin(own, vmax(before, added)), before = own;
    }
  }

 private:
  static constexpr int kWidth = 4;
  using Doubles = double __attribute__((vector_size(kWidth * sizeof(double))));

  const int vectors_;
  Doubles keys_[kWalkSize / kWidth];
};

class Walk {
 public:
  // Finds the `size` least keys from `least` on.
  Walk(const Tree& tree, const Float3& query, int size, Key least)
      : tree_(tree), query_(query), least_(least), best_(size), last_place_(best_.place(size - 1)) {}

  Key found(int slot) const { return best_.key_at(best_.place(slot)); }

  template <int Level>
  void visit(int node) {
    if constexpr (Level == 0) {
      scan(tree_.leaves[node]);
    } else {
      // No point of a child has a key under that of its box and its lowest index. The child's number takes
      // the lowest bits, which only loosens that bound a little.
      const Branch& branch = tree_.branches[Level][node];
      const VFloat gaps = branch.squared_gaps(query_);
      Key bounds[kLanes];
      for (int k = 0; k < kLanes; ++k) bounds[k] = near_key(gaps[k], branch.lowest_index[k] & -kLanes) | k;
      while (true) {
        Key nearest = bounds[0];
        for (int k = 1; k < kLanes; ++k) nearest = vmin(nearest, bounds[k]);
        const int child = nearest % kLanes;
        if (nearest - child >= worst_ || branch.lowest_index[child] == kNone) break;
        bounds[child] = ~Key(0);
        visit<Level - 1>(node * kLanes + child);
      }
    }
  }

 private:
  void scan(const Leaf& leaf) {
    float squares[kLeafSize];
    unsigned near = 0;
    for (int first = 0; first < kLeafSize; first += kLanes) {
      const VFloat squared = squared_distance(leaf.at.lanes(first), query_);
      store(squares + first, squared);
      near |= movemask(squared <= distance_of(worst_)) << first;
    }
    for_each_bit(near, [&](int k) {
      const Key key = near_key(squares[k], leaf.index[k]);
      best_.insert(key >= least_ ? key : kNoNeighbor);
    });
    worst_ = best_.key_at(last_place_);
  }

  const Tree& tree_;
  const Float3 query_;
  const Key least_;
  Ranking best_;
  const int last_place_;
  Key worst_ = kNoNeighbor;
};

void answer(const Knn& op, const Tree& tree, int cloud, const Point& query) {
  const int size = op.points.clouds.rows(cloud).size;
  Key last = size > 0 && query.usable() ? 0 : kNoNeighbor;
  for (int done = 0; done < op.k; done += vmin(kWalkSize, op.k - done)) {
    const int wanted = vmin(kWalkSize, op.k - done);
    Walk walk(tree, query.at, wanted, done ? last + 1 : 0);
    if (last != kNoNeighbor) {
      with_constant<0, kHighestLevel>(root_level(size), [&](auto level) { walk.visit<level()>(0); });
    }
    for (int slot = 0; slot < wanted; ++slot)
      op.write(cloud, query.index, done + slot, last = walk.found(slot));
  }
}

}  // namespace

template <>
size_t Kernels<Cpu>::knn(const Knn& op, void* workspace) const {
  Arena arena(workspace);
  const Tree forest = Tree::take(arena, op.points.clouds);
  const Tree of_queries = op.of_itself ? forest : Tree::take(arena, op.queries.clouds);
  if (!workspace) return arena.used();
  build(device.threads, op.points, forest);
  if (!op.of_itself) build(device.threads, op.queries, of_queries);

  const Clouds& queries = op.queries.clouds;
  parallel_ranges(device.threads, queries.total, kQueriesInTask, [&](int row, int end) {
    keep_subnormals();
    while (row < end) {
      const int cloud = queries.owner(row);
      const Rows rows = queries.rows(cloud);
      const Tree tree = forest.of_cloud(op.points.clouds, cloud);
      const Leaf* leaves = of_queries.of_cloud(queries, cloud).leaves;
      for (; row < vmin(end, rows.end()); ++row) {
        const int place = row - rows.begin;
        answer(op, tree, cloud, leaves[place / kLeafSize].point(place % kLeafSize));
      }
    }
  });
  return arena.used();
}

}  // namespace rk::pointops
