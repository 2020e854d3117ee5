// Exact k-nearest neighbours (kNN) and ball query on the GPU. A warp serves one query: its lanes test the 32
// children of a k-d tree node at once, and each holds one of the 32 best keys so far. No lane ever diverges,
// so the queries need no sorting.
#include "pointops/kdtree.cuh"
#include "pointops/neighbors.h"
#include "pointops/top_k.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kKnnBlockSize = 128;

template <class Ranking>
struct KnnSearch {
  const KdTree& tree;
  Ranking ranking;
  Float3 query;
  WarpTopK top;

  // Visits up to 32 nodes of a level, best first. A node's AABB and lowest index give a lower bound on its
  // points' keys.
  template <int Level>
  __device__ void visit(int first) {
    const Node node = tree.node(Level, first + lane_id());
    Key bound = near_key(ranking.rank(offset_to_box(node.low, node.high, query)), node.min_index);
    for (Key nearest; (nearest = warp_min(bound)) < top.worst;) {
      const int next = first + first_lane(warp_ballot(bound == nearest));
      if (bound == nearest) bound = kNoNeighbor;
      if constexpr (Level == 0) {
        const Point point = tree.point(next * kLeafSize + lane_id());
        top.add(near_key(ranking.rank(offset_to_point(point.position, query)), point.index));
      } else {
        visit<Level - 1>(next * kWarpSize);
      }
    }
  }
};

template <int Top, class Op, class Ranking>
__global__ void __launch_bounds__(kKnnBlockSize)
    knn_kernel(const Op op, const Ranking ranking, const __grid_constant__ KdForest forest) {
  const int row = blockIdx.x * (kKnnBlockSize / kWarpSize) + threadIdx.x / kWarpSize;
  if (row >= op.queries.clouds.total) return;
  const KdTree tree(forest, op.queries.clouds.cloud_of_row(row));
  // Self-queries run in the tree's order, which keeps it in the cache.
  const Point query =
      op.self_query ? load_read_only(forest.points + row) : Point::read(op.queries.positions, row);
  if constexpr (std::is_same_v<Op, NeighborSearch>) {
    if (op.is_answered(query.index)) return;
  }
  Key last = query.valid() ? 0 : kNoNeighbor;
  for (int done = 0; done < op.k; done += kWarpSize) {
    KnnSearch<Ranking> search = {
        tree, ranking, query.position, {vmin(kWarpSize, op.k - done), done ? last + 1 : 0}};
    if (last != kNoNeighbor) search.template visit<Top>(0);
    if (lane_id() < search.top.size) op.write(tree.cloud, query.index, done + lane_id(), search.top.best);
    last = search.top.worst;
  }
}

template <class Op, class Ranking>
size_t search_trees(const Device& device, const Op& op, Ranking ranking, void* workspace) {
  Arena arena(workspace);
  const KdForest forest(arena, op.points.clouds);
  if (!workspace) return arena.used();
  const Stream stream(device);
  forest.build(stream, op.points.positions);
  const auto kernel =
      with_constant<0, kMaxLevel>(forest.top, [](auto top) { return &knn_kernel<top(), Op, Ranking>; });
  stream.launch_blocks(kernel, ceil_div(op.queries.clouds.total, kKnnBlockSize / kWarpSize), kKnnBlockSize,
                       op, ranking, forest);
  return arena.used();
}

}  // namespace

template <>
size_t Kernels<Cuda>::knn(const Knn& op, void* workspace) const {
  return search_trees(device, op, Euclidean{}, workspace);
}

template <>
size_t NeighborKernels<Cuda>::tree_search(const NeighborSearch& op, void* workspace) const {
  return search_trees(device, op, op.metric, workspace);
}

}  // namespace rk::pointops
