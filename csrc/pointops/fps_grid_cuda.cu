// Farthest point sampling (FPS) by the whole GPU, which accepts samples out of order and sorts them at the
// end.
//
// A point x blocks a point p if x has the greater key and p is nearer to x than x's nearest sample. Keys only
// fall. So if nothing blocks p, no earlier pick can change p's key, and p can change the key of no earlier
// pick: sequential FPS takes p with the key that it has now, and p may be applied at once. The picks' keys
// fall too, so sorting the samples by key gives their exact order. A sample is settled once its key is above
// that of every remaining point, and a cloud is done once enough are.
//
// A round has two phases, with a barrier across the grid after each. First each block applies the last
// round's samples to its tiles of the k-d tree, and nominates the leaves' farthest points. Then a warp for
// each nominee searches the tree for a point that blocks it. Every round accepts the farthest point of all,
// and most add a fifth or more to the samples, so there are a few dozen.
#include <cooperative_groups.h>

#include "core/occupancy.cuh"
#include "pointops/fps_grid.cuh"

namespace rk::pointops::cuda {

namespace {

// A tile is some consecutive branches, which are the nodes of level 1. A warp has one leaf of each.
constexpr int kMaxTileBranches = 8, kBranchSize = 1 << level_bits(1);
static_assert(kBranchSize == kFpsBlockSize);

// Where in Totals::counts the nominees are counted.
constexpr int kNomineeCount = GridFps::kMaxClouds, kNumCounts = kNomineeCount + 1;

__device__ bool is_blocker(const Candidate& x, const Candidate& p) {
  return x.key() > p.key() && float_as_uint(squared_distance(x.point.position, p.point.position)) < x.dist2;
}

// Reads the members alone, as their padding is never written.
__device__ Candidate load_candidate(const Candidate& from) { return {from.point, from.dist2}; }

// Whether a sample can lower the distance of any of a node's points, the farthest of which is at `dist2`.
__device__ bool may_update(const Point& sample, const Node& node, uint32_t dist2) {
  return float_as_uint(node.squared_distance_to_box(sample.position)) < dist2;
}

// A cloud's tree, with its state in one round.
struct SampledTree : KdTree {
  const GridFps& fps;
  int round;

  __device__ SampledTree(const KdForest& forest, int cloud, const GridFps& fps, int round)
      : KdTree(forest, cloud), fps(fps), round(round) {}

  __device__ int* counts() const { return fps.totals[round % 2].counts; }
  __device__ Key* key_address(int level, int node, int of_round) const {
    return fps.totals[of_round % 2].keys + fps.first_key[level] + node_index(level, node);
  }
  __device__ Key key(int level, int node, int of_round) const {
    return node < count(level) ? *key_address(level, node, of_round) : 0;
  }
  __device__ Candidate farthest_of_leaf(int leaf) const {
    return leaf < count(0) ? load_candidate(fps.leaves[node_index(0, leaf)]) : Candidate::none();
  }
  __device__ Candidate candidate(int k) const {
    return {point(k), k < rows.size ? float_as_uint(fps.dist2[rows.begin + k]) : 0};
  }
};

// The division of the clouds into tiles. As in Clouds::first_run, each cloud has a spare one.
struct Tiling {
  int branches, count;

  Tiling(const Clouds& clouds, int branches)
      : branches(branches), count(clouds.total / (branches * kBranchSize) + clouds.count) {}

  // Calls body(cloud, tile) in the whole block, for each of its tiles in the clouds that have a bit in
  // `mask`.
  template <class Body>
  __device__ void for_each(const Clouds& clouds, unsigned mask, Body body) const {
    const int first =
        lane_id() < clouds.count ? clouds.begin(lane_id()) / (branches * kBranchSize) + lane_id() : count;
    for (int tile = blockIdx.x; tile < count; tile += gridDim.x) {
      const int cloud = __popc(warp_ballot(first <= tile)) - 1;
      if (mask >> cloud & 1) body(cloud, tile - warp_shuffle(first, cloud));
    }
  }
};

// A block's shared memory.
struct SharedStorage {
  static constexpr int kMaxNearby = kFpsBlockSize * 3 / 2;

  Candidate farthest[kMaxTileBranches][kWarpSize];  // of each leaf
  Node leaves[kMaxTileBranches][kWarpSize], branches[kMaxTileBranches];
  uint32_t branch_dist2[kMaxTileBranches];
  Point nearby[kMaxNearby];  // the new samples that may update the tile
  int num_nearby, num_nominees, first_nominee;
  int num_accepted[GridFps::kMaxClouds], first_accepted[GridFps::kMaxClouds];
};

// A block's first phase on one tile.
class Tile {
 public:
  __device__ Tile(const SampledTree& tree, int first_branch, int branches, SharedStorage& storage)
      : tree_(tree),
        first_branch_(first_branch),
        branches_(vmin(branches, tree.count(1) - first_branch)),
        storage_(storage) {}

  __device__ void initialize() const {
    for (int branch = 0; branch < branches_; ++branch) {
      const Point point = tree_.point(own_point(branch));
      store_leaf(branch, {point, float_as_uint(initial_distance(point))});
    }
    if (threadIdx.x == 0) storage_.num_nominees = 0;
    __syncthreads();
  }

  // Applies the cloud's samples from `begin` to `end`.
  __device__ void add_samples(int begin, int end) const {
    load();
    while (begin < end) {
      int count = 0;
      for (; begin < end && count + kFpsBlockSize <= SharedStorage::kMaxNearby; begin += kFpsBlockSize)
        count += __syncthreads_count(begin + threadIdx.x < end && keep_if_nearby(begin + threadIdx.x));
      if (threadIdx.x == 0) storage_.num_nearby = 0;
      for (int branch = 0; branch < branches_; ++branch) update_leaf(branch, count);
      __syncthreads();
    }
  }

  // Passes the tile's keys up the tree, and nominates each leaf's farthest point unless a sibling's blocks
  // it.
  __device__ void nominate() const {
    if (warp() < branches_) {
      const unsigned long long key = warp_max(storage_.farthest[warp()][lane_id()].key());
      if (const int level = lane_id() + 1; level <= tree_.forest.top) {
        Key* total = tree_.key_address(level, (first_branch_ + warp()) >> kLeafBits * lane_id(), tree_.round);
        atomicMax(reinterpret_cast<unsigned long long*>(total), key);
      }
    }
    int slot = -1;  // a lane for each branch
    for (int branch = 0; branch < branches_; ++branch) {
      const Candidate own = storage_.farthest[branch][warp()];
      const bool blocked = warp_ballot(is_blocker(storage_.farthest[branch][lane_id()], own));
      if (own.dist2 && !blocked && lane_id() == branch) slot = atomicAdd(&storage_.num_nominees, 1);
    }
    const int count = (__syncthreads(), threadIdx.x == 0 ? storage_.num_nominees : 0);
    if (count) storage_.first_nominee = atomicAdd(tree_.counts() + kNomineeCount, count);
    const Candidate own = slot >= 0 ? storage_.farthest[lane_id()][warp()] : Candidate::none();
    __syncthreads();
    if (slot >= 0) tree_.fps.nominees[storage_.first_nominee + slot] = own;
  }

 private:
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ int own_point(int branch) const { return (first_branch_ + branch) * kBranchSize + threadIdx.x; }

  __device__ void load() const {
    if (warp() < branches_) {
      const int leaf = first_branch_ * kWarpSize + threadIdx.x;
      const Node box = tree_.node(0, leaf), branch_box = tree_.node(1, first_branch_ + warp());
      const Candidate farthest = tree_.farthest_of_leaf(leaf);
      storage_.leaves[warp()][lane_id()] = box, storage_.farthest[warp()][lane_id()] = farthest;
      const uint32_t dist2 = warp_max(farthest.dist2);
      if (lane_id() == 0) storage_.branches[warp()] = branch_box, storage_.branch_dist2[warp()] = dist2;
    }
    if (threadIdx.x == 0) storage_.num_nearby = storage_.num_nominees = 0;
    __syncthreads();
  }

  __device__ bool keep_if_nearby(int index) const {
    const Point sample = tree_.fps.samples[tree_.rows.begin + index];
    bool nearby = false;
    for (int branch = 0; branch < branches_; ++branch)
      nearby |= may_update(sample, storage_.branches[branch], storage_.branch_dist2[branch]);
    if (nearby) storage_.nearby[atomicAdd(&storage_.num_nearby, 1)] = sample;
    return nearby;
  }

  // Applies `count` nearby samples to this warp's leaf of a branch. Its points are read only if one may
  // matter.
  __device__ void update_leaf(int branch, int count) const {
    const Node box = storage_.leaves[branch][warp()];
    const uint32_t farthest = storage_.farthest[branch][warp()].dist2;
    const auto updating = [&](int first) {
      const int own = first + lane_id();
      return warp_ballot(own < count && may_update(storage_.nearby[own], box, farthest));
    };
    int first = 0;
    unsigned lanes = 0;
    while (first < count && !(lanes = updating(first))) first += kWarpSize;
    if (!lanes) return;
    Candidate own = tree_.candidate(own_point(branch));
    const uint32_t before = own.dist2;
    for (; first < count; lanes = updating(first += kWarpSize)) {
      for (; lanes; lanes &= lanes - 1) own.add_sample(storage_.nearby[first + first_lane(lanes)]);
    }
    if (warp_ballot(own.dist2 != before)) store_leaf(branch, own);
  }

  __device__ void store_leaf(int branch, const Candidate& own) const {
    const int k = own_point(branch);
    if (k < tree_.rows.size) tree_.fps.dist2[tree_.rows.begin + k] = uint_as_float(own.dist2);
    const int farthest = first_lane(warp_ballot(own.key() == warp_max(own.key())));
    __syncwarp();  // the old one has been read
    if (lane_id() != farthest) return;
    storage_.farthest[branch][warp()] = own;
    if (k < tree_.rows.size) tree_.fps.leaves[tree_.node_index(0, k / kLeafSize)] = own;
  }

  const SampledTree& tree_;
  const int first_branch_, branches_;
  SharedStorage& storage_;
};

// Whether a nominee must wait for a later round, as far as one node shows. It must if a point there blocks
// it. It also waits if it is far behind the farthest point, as it may never be needed, or if the search would
// take more than `visits`, which would hold up the round.
template <int Level>
__device__ bool must_wait(const SampledTree& tree, int node, const Candidate& nominee, int& visits) {
  // A float's bits hold 23 of mantissa, so this is a factor of four in the squared distance.
  constexpr uint32_t kMaxLead = 2 << 23;
  const int own = node * kWarpSize + lane_id();
  if constexpr (Level == 0) {
    return warp_ballot(is_blocker(tree.candidate(own), nominee));
  } else {
    const Node child = tree.node(Level - 1, own);
    Key key;
    if constexpr (Level == 1) {
      const Candidate farthest = tree.farthest_of_leaf(own);
      if (warp_ballot(is_blocker(farthest, nominee))) return true;
      key = farthest.key();
    } else {
      key = tree.key(Level - 1, own, tree.round);
      if (warp_ballot(key_distance_bits(key) > nominee.dist2 + kMaxLead)) return true;
    }
    unsigned lanes =
        warp_ballot(key > nominee.key() && may_update(nominee.point, child, key_distance_bits(key)));
    if ((visits -= __popc(lanes)) < 0) return true;
    for (; lanes; lanes &= lanes - 1) {
      if (must_wait<Level - 1>(tree, node * kWarpSize + first_lane(lanes), nominee, visits)) return true;
    }
    return false;
  }
}

// Whether a nominee of this cloud becomes a sample now.
__device__ bool is_accepted(const SampledTree& tree, const Candidate& nominee) {
  constexpr int kMaxVisits = 12;
  int visits = kMaxVisits;
  return !with_constant<1, kMaxLevel>(
      tree.forest.top, [&](auto top) { return must_wait<top() + 1>(tree, 0, nominee, visits); });
}

// Adds the accepted nominees to the samples. They are dealt out to the blocks, then to the warps, and then to
// the lanes. A warp searches for one of its nominees at a time.
__device__ void accept_nominees(const KdForest& forest, const GridFps& fps, int round,
                                SharedStorage& storage) {
  const int count = fps.totals[round % 2].counts[kNomineeCount];
  const uint32_t end = lane_id() < forest.clouds.count ? forest.clouds.rows(lane_id()).end() : kNoIndex;
  for (int first = blockIdx.x; first < count; first += gridDim.x * kFpsBlockSize) {
    const int k = first + transposed_thread_index() * gridDim.x;
    const Candidate own = k < count ? load_candidate(fps.nominees[k]) : Candidate::none();
    if (threadIdx.x < GridFps::kMaxClouds) storage.num_accepted[threadIdx.x] = 0;
    __syncthreads();
    int own_cloud = -1, slot = 0;
    for (unsigned lanes = warp_ballot(k < count); lanes; lanes &= lanes - 1) {
      const int lane = first_lane(lanes);
      const auto from_lane = [&](auto value) { return warp_shuffle(value, lane); };
      const Float3& p = own.point.position;
      const Candidate nominee = {
          {{from_lane(p.x), from_lane(p.y), from_lane(p.z)}, from_lane(own.point.index)},
          from_lane(own.dist2)};
      const int cloud = __popc(warp_ballot(end <= nominee.point.index));
      if (is_accepted({forest, cloud, fps, round}, nominee) && lane == lane_id())
        own_cloud = cloud, slot = atomicAdd(&storage.num_accepted[cloud], 1);
    }
    __syncthreads();
    if (const int cloud = threadIdx.x; cloud < forest.clouds.count && storage.num_accepted[cloud])
      storage.first_accepted[cloud] =
          forest.clouds.begin(cloud) + atomicAdd(fps.num_samples + cloud, storage.num_accepted[cloud]);
    __syncthreads();
    if (own_cloud >= 0) {
      const int row = storage.first_accepted[own_cloud] + slot;
      fps.samples[row] = own.point, fps.sample_dist2[row] = uint_as_float(own.dist2);
    }
  }
}

__device__ Key sample_key(const GridFps& fps, int row) {
  return far_key(fps.sample_dist2[row], fps.samples[row].index);
}

// Counts the settled ones among a cloud's first `count` samples. Its tiles share them out.
__device__ void count_settled(const SampledTree& tree, int count, int tile, int branches) {
  const int tiles = ceil_div(tree.count(1), branches);
  if (tile >= tiles) return;
  const Key farthest = warp_max(tree.key(tree.forest.top, lane_id(), tree.round));
  int settled = 0;
  for (int64_t first = tile * kFpsBlockSize; first < count; first += tiles * kFpsBlockSize) {
    const int64_t k = first + threadIdx.x;
    settled += __syncthreads_count(k < count && sample_key(tree.fps, tree.rows.begin + k) > farthest);
  }
  if (settled && threadIdx.x == 0) atomicAdd(tree.counts() + tree.cloud, settled);
}

__global__ void __launch_bounds__(kFpsBlockSize, 1)
    sample_in_rounds(const Fps op, const __grid_constant__ KdForest forest,
                     const __grid_constant__ GridFps fps, const Tiling tiling) {
  __shared__ SharedStorage storage;
  const auto grid = cooperative_groups::this_grid();
  // Each lane follows one cloud, in every warp.
  const int wanted = lane_id() < op.samples.count ? op.samples.rows(lane_id()).size : 0;
  for (int round = 0, applied = 0;; ++round) {
    const GridFps::Totals& last = fps.totals[(round + 1) % 2];
    const int accepted = fps.num_samples[lane_id()], settled = last.counts[lane_id()];
    const unsigned running = warp_ballot((round == 0 || accepted > applied) && settled < wanted);
    if (!running) return;
    tiling.for_each(forest.clouds, running, [&](int cloud, int index) {
      const SampledTree tree(forest, cloud, fps, round);
      const Tile tile(tree, index * tiling.branches, tiling.branches, storage);
      round ? tile.add_samples(warp_shuffle(applied, cloud), warp_shuffle(accepted, cloud))
            : tile.initialize();
      tile.nominate();
    });
    applied = accepted;
    grid.sync();

    accept_nominees(forest, fps, round, storage);
    tiling.for_each(forest.clouds, running & warp_ballot(applied >= wanted), [&](int cloud, int index) {
      count_settled({forest, cloud, fps, round}, warp_shuffle(applied, cloud), index, tiling.branches);
    });
    const int thread = blockIdx.x * kFpsBlockSize + threadIdx.x;
    for (int k = thread; k < fps.num_keys; k += gridDim.x * kFpsBlockSize) last.keys[k] = 0;
    if (thread < kNumCounts) last.counts[thread] = 0;
    grid.sync();
  }
}

constexpr int kMergeWays = 8;

// A pass of a merge sort of each cloud's samples by falling key, with a thread for each. It merges sorted
// runs of `width`: a key's place is the number of greater ones. The first pass reads the samples, and the
// last, which has a null `to`, writes the op's result.
__global__ void merge_samples(const Fps op, const GridFps fps, int64_t width, const Key* from, Key* to) {
  const Clouds& clouds = op.points.clouds;
  if (thread_index() >= clouds.total) return;
  const int row = thread_index(), cloud = clouds.cloud_of_row(row), begin = clouds.begin(cloud);
  const int count = fps.num_samples[cloud];
  if (row - begin >= count) return;
  const auto key_at = [&](int k) { return width == 1 ? sample_key(fps, begin + k) : from[begin + k]; };
  const Key key = key_at(row - begin);
  const int64_t first = (row - begin) & -(width * kMergeWays);
  int greater[kMergeWays] = {};
  for (int64_t step = width; step > 0; step /= 2) {
#pragma unroll
    for (int run = 0; run < kMergeWays; ++run) {
      const int64_t probe = greater[run] + step - 1, k = first + run * width + probe;
      if (probe < width && k < count && key_at(k) > key) greater[run] += step;
    }
  }
  int place = first;
  for (const int keys : greater) place += keys;
  if (to) {
    to[begin + place] = key;
  } else if (const RowRange samples = op.samples.rows(cloud); place < samples.size) {
    op.write(cloud, samples.begin + place, far_index(key));
  }
}

__global__ void pad_samples(const Fps op, const int* num_samples) {
  if (thread_index() >= op.samples.total) return;
  const int sample = thread_index(), cloud = op.samples.cloud_of_row(sample);
  if (sample - op.samples.begin(cloud) >= num_samples[cloud])
    op.index[sample] = op.padding_index(cloud, num_samples[cloud]);
}

// The smallest tiles that give no block more of them than the largest would.
Tiling balanced_tiling(const Clouds& clouds, int blocks) {
  const int per_block = ceil_div(Tiling(clouds, kMaxTileBranches).count, blocks);
  int branches = 1;
  while (ceil_div(Tiling(clouds, branches).count, blocks) > per_block) ++branches;
  return {clouds, branches};
}

}  // namespace

GridFps::GridFps(Arena& arena, const KdForest& forest)
    : dist2(arena.allocate<float>(forest.clouds.total)),
      leaves(arena.allocate<Candidate>(forest.clouds.runs(kLeafBits))),
      nominees(arena.allocate<Candidate>(forest.clouds.runs(kLeafBits))),
      samples(forest.scratch_points),
      sample_dist2(arena.allocate<float>(forest.clouds.total)),
      num_samples(arena.allocate<int>(kMaxClouds)),
      first_key{},
      num_keys(0) {
  for (int level = 1; level <= forest.top; ++level)
    first_key[level] = num_keys, num_keys += forest.clouds.runs(level_bits(level));
  for (Totals& own : totals) own = {arena.allocate<int>(kNumCounts), arena.allocate<Key>(num_keys)};
}

void GridFps::run(const Stream& stream, const Fps& op, const KdForest& forest) const {
  const Clouds& clouds = forest.clouds;
  // The counts and the totals lie together.
  stream.clear(num_samples,
               reinterpret_cast<char*>(totals[1].keys + num_keys) - reinterpret_cast<char*>(num_samples));
  const int multiprocessors = multiprocessor_count();
  const Tiling tiling = balanced_tiling(clouds, multiprocessors);
  const void* arguments[] = {&op, &forest, this, &tiling};
  cuda_check(cudaLaunchCooperativeKernel(sample_in_rounds, vmin(clouds.runs(level_bits(1)), multiprocessors),
                                         kFpsBlockSize, const_cast<void**>(arguments), 0, stream.handle()));

  static_assert(sizeof(Point) == 2 * sizeof(Key));
  Key *from = reinterpret_cast<Key*>(forest.points), *to = from + clouds.total;
  for (int64_t width = 1; width < clouds.max_size; width *= kMergeWays, std::swap(from, to)) {
    const bool is_last = width * kMergeWays >= clouds.max_size;
    stream.launch(merge_samples, clouds.total, op, *this, width, from, is_last ? nullptr : to);
  }
  stream.launch(pad_samples, op.samples.total, op, num_samples);
}

}  // namespace rk::pointops::cuda
