// Exact k-nearest neighbours (kNN) and ball query on the CPU: each query traverses its cloud's k-d tree, best
// child first. Queries run in the order of a tree of their own, which keeps what they need in the cache.
#include "pointops/ieee_cpu.h"
#include "pointops/kdtree_cpu.h"
#include "pointops/neighbors.h"
#include "pointops/top_k_cpu.h"

namespace rk::pointops {

using namespace cpu;

namespace {

constexpr int kQueriesPerTask = 256;

template <class Ranking>
class KnnSearch {
 public:
  // A search for the `size` smallest keys from `min_key` on.
  KnnSearch(const KdTree& tree, Ranking ranking, const Float3& query, int size, Key min_key)
      : tree_(tree), ranking_(ranking), query_(query), best_(size, min_key) {}

  Key found(int slot) const { return best_.found(slot); }

  template <int Level>
  RK_HD void visit(int node) {
    if constexpr (Level == 0) {
      scan(tree_.leaves[node]);
    } else {
      // A child's AABB and lowest index give a lower bound on its points' keys. The child's number takes the
      // lowest bits, which only loosens that bound a little.
      const Branch& branch = tree_.branches[Level][node];
      const VFloat box_ranks = ranking_.rank(offset_to_box(branch.low.lanes(), branch.high.lanes(), query_));
      Key bounds[kLanes];
      for (int k = 0; k < kLanes; ++k) bounds[k] = near_key(box_ranks[k], branch.min_index[k] & -kLanes) | k;
      while (true) {
        Key nearest = bounds[0];
        for (int k = 1; k < kLanes; ++k) nearest = vmin(nearest, bounds[k]);
        const int child = nearest % kLanes;
        if (nearest - child >= best_.worst() || branch.min_index[child] == kNoIndex) break;
        bounds[child] = ~Key(0);
        visit<Level - 1>(node * kLanes + child);
      }
    }
  }

 private:
  RK_HD void scan(const Leaf& leaf) {
    float leaf_ranks[kLeafSize];
    unsigned near = 0;
    for (int first = 0; first < kLeafSize; first += kLanes) {
      const VFloat ranks = ranking_.rank(offset_to_point(leaf.position.lanes(first), query_));
      store(leaf_ranks + first, ranks);
      VInt better = ranks <= key_distance(best_.worst());
      if (ranking_.ball) {  // all its ranks tie
        VUint indices;
        std::memcpy(&indices, leaf.index + first, sizeof indices);
        better &= indices < near_index(best_.worst());
      }
      near |= movemask(better) << first;
    }
    best_.add(near, [&](int k) { return near_key(leaf_ranks[k], leaf.index[k]); });
  }

  const KdTree& tree_;
  const Ranking ranking_;
  const Float3 query_;
  TopK best_;
};

template <class Op, class Ranking>
void search_query(const Op& op, Ranking ranking, const KdTree& tree, int cloud, const Point& query) {
  if constexpr (std::is_same_v<Op, NeighborSearch>) {
    if (op.is_answered(query.index)) return;
  }
  const int size = op.points.clouds.rows(cloud).size;
  Key last = size > 0 && query.valid() ? 0 : kNoNeighbor;
  for (int done = 0; done < op.k; done += vmin(TopK::kMaxSize, op.k - done)) {
    const int wanted = vmin(TopK::kMaxSize, op.k - done);
    KnnSearch search(tree, ranking, query.position, wanted, done ? last + 1 : 0);
    if (last != kNoNeighbor) {
      // GCC would not inline this, and then compile the whole search without AVX2.
      with_constant<0, kMaxLevel>(root_level(size), [&](auto level) __attribute__((always_inline)) {
        search.template visit<level()>(0);
      });
    }
    for (int slot = 0; slot < wanted; ++slot)
      op.write(cloud, query.index, done + slot, last = search.found(slot));
  }
}

template <class Op, class Ranking>
size_t search_trees(const Device& device, const Op& op, Ranking ranking, void* workspace) {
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
        search_query(op, ranking, tree, cloud, leaves[index / kLeafSize].point(index % kLeafSize));
      }
    }
  });
  return arena.used();
}

}  // namespace

template <>
size_t Kernels<Cpu>::knn(const Knn& op, void* workspace) const {
  return search_trees(device, op, Euclidean{}, workspace);
}

template <>
size_t NeighborKernels<Cpu>::tree_search(const NeighborSearch& op, void* workspace) const {
  return search_trees(device, op, op.metric, workspace);
}

}  // namespace rk::pointops
