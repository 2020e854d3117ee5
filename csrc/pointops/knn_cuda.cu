// Exact k-nearest neighbours (kNN) on the GPU. A warp serves one query: its lanes test the 32 children of a
// k-d tree node at once, and each holds one of the 32 best keys so far. No lane ever diverges, so the queries
// need no sorting.
#include "pointops/kdtree.cuh"
#include "pointops/warp_sort.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kKnnBlockSize = 128;

// Sorting a leaf and merging it costs about as much as inserting this many points one by one.
constexpr int kMaxInsertions = 10;

// A search for the `size` smallest keys from `min_key` on. A k over 32 takes several.
struct KnnSearch {
  const KdTree& tree;
  Float3 query;
  int size;
  Key min_key;
  Key best = kNoNeighbor, worst = kNoNeighbor;  // this lane's, and that of lane size - 1

  // Visits up to 32 nodes of a level, nearest first. A node's AABB and lowest index give a lower bound on its
  // points' keys.
  template <int Level>
  __device__ void visit(int first) {
    const Node node = tree.node(Level, first + lane_id());
    Key bound = near_key(node.squared_distance_to_box(query), node.min_index);
    for (Key nearest; (nearest = warp_min(bound)) < worst;) {
      const int next = first + first_lane(warp_ballot(bound == nearest));
      if (bound == nearest) bound = kNoNeighbor;
      if constexpr (Level == 0) {
        scan(tree.point(next * kLeafSize + lane_id()));
      } else {
        visit<Level - 1>(next * kWarpSize);
      }
    }
  }

  __device__ void scan(const Point& point) {
    const Key key = near_key(squared_distance(point.position, query), point.index);
    const bool better = key < worst && key >= min_key;
    unsigned lanes = warp_ballot(better);
    if (__popc(lanes) > kMaxInsertions) {
      const Key sorted = warp_sort(better ? key : kNoNeighbor);
      if (warp_shuffle(best, 0) == kNoNeighbor) {
        best = sorted;
      } else {
        // The lane-wise minima of a rising and a falling run are the smallest 32 of both, and are bitonic.
        best = bitonic_merge<kWarpSize>(vmin(best, warp_shuffle(sorted, kWarpSize - 1 - lane_id())));
      }
    } else {
      for (; lanes; lanes &= lanes - 1) insert(warp_shuffle(key, first_lane(lanes)));
    }
    worst = warp_shuffle(best, size - 1);
  }

  __device__ void insert(Key key) {
    const Key below = __shfl_up_sync(kFullMask, best, 1);
    if (key < best) best = lane_id() > 0 && key < below ? below : key;
  }
};

template <int Top>
__global__ void __launch_bounds__(kKnnBlockSize)
    knn_kernel(const Knn op, const __grid_constant__ KdForest forest) {
  const int row = blockIdx.x * (kKnnBlockSize / kWarpSize) + threadIdx.x / kWarpSize;
  if (row >= op.queries.clouds.total) return;
  const KdTree tree(forest, op.queries.clouds.cloud_of_row(row));
  // Self-queries run in the tree's order, which keeps it in the cache.
  const Point query =
      op.self_query ? load_read_only(forest.points + row) : Point::read(op.queries.positions, row);
  Key last = query.valid() ? 0 : kNoNeighbor;
  for (int done = 0; done < op.k; done += kWarpSize) {
    KnnSearch search = {tree, query.position, vmin(kWarpSize, op.k - done), done ? last + 1 : 0};
    if (last != kNoNeighbor) search.visit<Top>(0);
    if (lane_id() < search.size) op.write(tree.cloud, query.index, done + lane_id(), search.best);
    last = search.worst;
  }
}

}  // namespace

template <>
size_t Kernels<Cuda>::knn(const Knn& op, void* workspace) const {
  Arena arena(workspace);
  const KdForest forest(arena, op.points.clouds);
  if (!workspace) return arena.used();
  const Stream stream(device);
  forest.build(stream, op.points.positions);
  const auto kernel = with_constant<0, kMaxLevel>(forest.top, [](auto top) { return &knn_kernel<top()>; });
  stream.launch_blocks(kernel, ceil_div(op.queries.clouds.total, kKnnBlockSize / kWarpSize), kKnnBlockSize,
                       op, forest);
  return arena.used();
}

}  // namespace rk::pointops
