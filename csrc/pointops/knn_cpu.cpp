// Exact k-nearest neighbours (kNN) on the CPU: each query traverses its cloud's k-d tree, nearest child
// first. Queries run in the order of a tree of their own, which keeps what they need in the cache.
#include "pointops/ieee_cpu.h"
#include "pointops/kdtree_cpu.h"

namespace rk::pointops {

using namespace cpu;

namespace {

// One traversal finds up to this many. A larger k takes more, each for the keys after the last one found.
constexpr int kMaxKPerSearch = 128;
constexpr int kQueriesPerTask = 256;

// The smallest keys so far, sorted. An insertion has no branch to mispredict: each slot takes the new key,
// clamped between its own and the one before. A key's bits, read as a double, order as it does, and doubles
// have vector minima. Consecutive slots lie in consecutive vectors, so only the first vector needs a shuffle.
class TopK {
 public:
  explicit TopK(int size) : vectors_(ceil_div(size, kWidth)) {
    std::fill_n(keys_, vectors_, Doubles{} + std::bit_cast<double>(kNoNeighbor));
  }

  // Where a slot is stored, for key_at().
  int storage_index(int slot) const { return slot % vectors_ * kWidth + slot / vectors_; }
  Key key_at(int index) const {
    return std::bit_cast<Key>(keys_[unsigned(index) / kWidth][unsigned(index) % kWidth]);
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
  Doubles keys_[kMaxKPerSearch / kWidth];
};

class KnnSearch {
 public:
  // A search for the `size` smallest keys from `min_key` on.
  KnnSearch(const KdTree& tree, const Float3& query, int size, Key min_key)
      : tree_(tree),
        query_(query),
        min_key_(min_key),
        best_(size),
        last_index_(best_.storage_index(size - 1)) {}

  Key found(int slot) const { return best_.key_at(best_.storage_index(slot)); }

  template <int Level>
  void visit(int node) {
    if constexpr (Level == 0) {
      scan(tree_.leaves[node]);
    } else {
      // A child's AABB and lowest index give a lower bound on its points' keys. The child's number takes the
      // lowest bits, which only loosens that bound a little.
      const Branch& branch = tree_.branches[Level][node];
      const VFloat box_dist2 = branch.squared_distances_to_boxes(query_);
      Key bounds[kLanes];
      for (int k = 0; k < kLanes; ++k) bounds[k] = near_key(box_dist2[k], branch.min_index[k] & -kLanes) | k;
      while (true) {
        Key nearest = bounds[0];
        for (int k = 1; k < kLanes; ++k) nearest = vmin(nearest, bounds[k]);
        const int child = nearest % kLanes;
        if (nearest - child >= worst_ || branch.min_index[child] == kNoIndex) break;
        bounds[child] = ~Key(0);
        visit<Level - 1>(node * kLanes + child);
      }
    }
  }

 private:
  void scan(const Leaf& leaf) {
    float leaf_dist2[kLeafSize];
    unsigned near = 0;
    for (int first = 0; first < kLeafSize; first += kLanes) {
      const VFloat dist2 = squared_distance(leaf.position.lanes(first), query_);
      store(leaf_dist2 + first, dist2);
      near |= movemask(dist2 <= key_distance(worst_)) << first;
    }
    for_each_bit(near, [&](int k) {
      const Key key = near_key(leaf_dist2[k], leaf.index[k]);
      best_.insert(key >= min_key_ ? key : kNoNeighbor);
    });
    worst_ = best_.key_at(last_index_);
  }

  const KdTree& tree_;
  const Float3 query_;
  const Key min_key_;
  TopK best_;
  const int last_index_;
  Key worst_ = kNoNeighbor;
};

void search_query(const Knn& op, const KdTree& tree, int cloud, const Point& query) {
  const int size = op.points.clouds.rows(cloud).size;
  Key last = size > 0 && query.valid() ? 0 : kNoNeighbor;
  for (int done = 0; done < op.k; done += vmin(kMaxKPerSearch, op.k - done)) {
    const int wanted = vmin(kMaxKPerSearch, op.k - done);
    KnnSearch search(tree, query.position, wanted, done ? last + 1 : 0);
    if (last != kNoNeighbor) {
      with_constant<0, kMaxLevel>(root_level(size), [&](auto level) { search.visit<level()>(0); });
    }
    for (int slot = 0; slot < wanted; ++slot)
      op.write(cloud, query.index, done + slot, last = search.found(slot));
  }
}

}  // namespace

template <>
size_t Kernels<Cpu>::knn(const Knn& op, void* workspace) const {
  Arena arena(workspace);
  const KdTree forest = KdTree::allocate(arena, op.points.clouds);
  const KdTree query_forest = op.self_query ? forest : KdTree::allocate(arena, op.queries.clouds);
  if (!workspace) return arena.used();
  build_kdtrees(device.threads, op.points, forest);
  if (!op.self_query) build_kdtrees(device.threads, op.queries, query_forest);

  const Clouds& queries = op.queries.clouds;
  parallel_ranges(device.threads, queries.total, kQueriesPerTask, [&](int row, int end) {
    enable_subnormals();
    while (row < end) {
      const int cloud = queries.cloud_of_row(row);
      const RowRange rows = queries.rows(cloud);
      const KdTree tree = forest.for_cloud(op.points.clouds, cloud);
      const Leaf* leaves = query_forest.for_cloud(queries, cloud).leaves;
      for (; row < vmin(end, rows.end()); ++row) {
        const int index = row - rows.begin;
        search_query(op, tree, cloud, leaves[index / kLeafSize].point(index % kLeafSize));
      }
    }
  });
  return arena.used();
}

}  // namespace rk::pointops
