// Nearest neighbours on the GPU. A warp serves one query: its lanes test a node's 32 children at once, and
// each holds one of the 32 best keys so far. No lane ever diverges, so queries need no order among
// themselves.
#include "pointops/kdtree.cuh"
#include "pointops/warp_sort.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kQueryBlock = 128;

// Sorting a leaf and merging it costs about as much as inserting this many points one by one.
constexpr int kMaxInsertions = 10;

// Finds the `size` least keys from `least` on. A k over 32 takes several walks.
struct Walk {
  const Tree& tree;
  Float3 query;
  int size;
  Key least;
  Key best = kNoNeighbor, worst = kNoNeighbor;  // this lane's, and that of lane size - 1

  // Takes up to 32 nodes of a level, nearest first. No point of one has a key under that of its box and its
  // lowest index.
  template <int Level>
  __device__ void visit(int first) {
    const Node node = tree.node(Level, first + lane_id());
    Key bound = near_key(node.squared_gap(query), node.lowest_index);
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
    const Key key = near_key(squared_distance(point.at, query), point.index);
    const bool better = key < worst && key >= least;
    unsigned lanes = warp_ballot(better);
    if (__popc(lanes) > kMaxInsertions) {
      const Key rising = warp_sort(better ? key : kNoNeighbor);
      if (warp_shuffle(best, 0) == kNoNeighbor) {
        best = rising;
      } else {
        // The lesser of a rising and a falling run, lane by lane, are the least 32 of both, and are bitonic.
        best = sort_bitonic<kWarpSize>(vmin(best, warp_shuffle(rising, kWarpSize - 1 - lane_id())));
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
__global__ void __launch_bounds__(kQueryBlock)
    find_neighbors(const Knn op, const __grid_constant__ Forest forest) {
  const int row = blockIdx.x * (kQueryBlock / kWarpSize) + threadIdx.x / kWarpSize;
  if (row >= op.queries.clouds.total) return;
  const Tree tree(forest, op.queries.clouds.owner(row));
  // The points themselves are asked in the tree's order, which keeps it in the cache.
  const Point query = op.of_itself ? read_only(forest.points + row) : Point::read(op.queries.positions, row);
  Key last = query.usable() ? 0 : kNoNeighbor;
  for (int done = 0; done < op.k; done += kWarpSize) {
    Walk walk = {tree, query.at, vmin(kWarpSize, op.k - done), done ? last + 1 : 0};
    if (last != kNoNeighbor) walk.visit<Top>(0);
    if (lane_id() < walk.size) op.write(tree.cloud, query.index, done + lane_id(), walk.best);
    last = walk.worst;
  }
}

}  // namespace

template <>
size_t Kernels<Cuda>::knn(const Knn& op, void* workspace) const {
  Arena arena(workspace);
  const Forest forest(arena, op.points.clouds);
  if (!workspace) return arena.used();
  const Stream stream(device);
  forest.build(stream, op.points.positions);
  const auto kernel =
      with_constant<0, kHighestLevel>(forest.top, [](auto top) { return &find_neighbors<top()>; });
  stream.launch_blocks(kernel, ceil_div(op.queries.clouds.total, kQueryBlock / kWarpSize), kQueryBlock, op,
                       forest);
  return arena.used();
}

}  // namespace rk::pointops
