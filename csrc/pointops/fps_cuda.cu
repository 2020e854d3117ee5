// Farthest points on the GPU, with a block for each cloud.
//
// Picks follow one another, so what counts is the time from one to the next. A small cloud is one contest
// (fps_block.cuh). A large one is sampled in rounds. Each round lists every point whose key is at least some
// floor, and runs a contest among those until their best falls under it. That is exact, since keys only fall:
// no other point could have won meanwhile. Only then do the round's samples, often hundreds, go down the
// tree, all warps at once, into the nodes whose box is nearer to them than the node's farthest point is.
#include "pointops/fps_block.cuh"
#include "pointops/kdtree.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kSmallShare = 2, kSmallCloud = kSmallShare * kContestBlock, kCandidates = kContestBlock;

// The subtrees are the nodes of the lowest level that has no more of them than the block has threads. Each
// belongs to one warp throughout, so the tree's state needs neither atomics nor barriers.
constexpr int kHighestSubtree = 4;
static_assert((int64_t(kContestBlock) << bits_at(kHighestSubtree)) > INT_MAX);

__device__ void fill_up(const Farthest& op, int cloud, int picked) {
  const Rows samples = op.samples.rows(cloud);
  __syncthreads();  // the first sample has been written
  for (int k = picked + threadIdx.x; k < samples.size; k += blockDim.x) {
    op.index[samples.begin + k] = op.filler(cloud, picked);
  }
}

__global__ void __launch_bounds__(kContestBlock) sample_small_clouds(const Farthest op) {
  __shared__ Contest contest;
  const int cloud = blockIdx.x;
  const Rows rows = op.points.clouds.rows(cloud), samples = op.samples.rows(cloud);
  Candidate own[kSmallShare];
#pragma unroll
  for (int k = 0; k < kSmallShare; ++k) {
    const int place = k * kContestBlock + dealt_index();
    const Point point =
        place < rows.size ? Point::read(op.points.positions, rows.begin + place) : Point::none();
    own[k] = {point, float_as_uint(first_distance(point))};
  }
  const int picked = contest.run(own, samples.size, kMinApart, [&](int order, const Point& sample) {
    op.write(cloud, samples.begin + order, sample.index);
  });
  fill_up(op, cloud, picked);
}

// For the points in the forest's order, the distance to the nearest sample; for nodes, the greatest key.
struct State {
  float* squared;
  Key* farthest[kHighestSubtree];

  State(Arena& arena, const Clouds& clouds) : squared(arena.allocate<float>(clouds.total)), farthest{} {
    for (int level = 0; level < level_with(kContestBlock, clouds.largest); ++level) {
      farthest[level] = arena.allocate<Key>(clouds.runs(bits_at(level)));
    }
  }
};

// What a block shares.
struct Round {
  Contest contest;
  Point points[kCandidates];  // the candidates as they are listed, and then the samples
  float squared[kCandidates];
  Key of_warp[kWarpSize];
  int listed;
};

// Whether a sample can bring any of a node's points nearer.
__device__ bool reaches(const Float3& sample, const Node& node, Key farthest) {
  return float_as_uint(node.squared_gap(sample)) < distance_bits(farthest);
}

// A warp's walks down a cloud's tree.
struct Walker {
  const Tree& tree;
  const State& state;
  Round& round;

  __device__ Key* farthest(int level, int node) const {
    return state.farthest[level] + tree.place(level, node);
  }
  __device__ Key key_of(int level, int node) const {
    return node < tree.count(level) ? *farthest(level, node) : 0;
  }
  __device__ float* squared(int k) const { return state.squared + tree.rows.begin + k; }
  __device__ float squared_of(int k) const { return k < tree.rows.size ? *squared(k) : 0.f; }

  // Lists the node's points with keys from `floor` on. Gives up, and returns false, once there are too many.
  template <int Level>
  __device__ bool list(int node, Key floor) const {
    const int own = node * kWarpSize + lane_id();
    if constexpr (Level == 0) {
      const Point point = tree.point(own);
      const float distance = squared_of(own);
      const bool listed = far_key(distance, point.index) >= floor;
      const unsigned lanes = warp_ballot(listed);
      const int first = warp_shuffle(lane_id() == 0 ? atomicAdd(&round.listed, __popc(lanes)) : 0, 0);
      if (first + __popc(lanes) > kCandidates) return false;
      if (const int slot = first + __popc(lanes & lanemask_lt()); listed) {
        round.points[slot] = point, round.squared[slot] = distance;
      }
    } else {
      for (unsigned lanes = warp_ballot(key_of(Level - 1, own) >= floor); lanes; lanes &= lanes - 1) {
        if (!list<Level - 1>(node * kWarpSize + first_lane(lanes), floor)) return false;
      }
    }
    return true;
  }

  // Adds those of 32 samples that have a bit in `chosen` to a node, and returns its new greatest key.
  template <int Level>
  __device__ Key add(int node, const Point* samples, unsigned chosen) const {
    const int own = node * kWarpSize + lane_id();
    if constexpr (Level == 0) {
      const Point point = tree.point(own);
      const uint32_t before = float_as_uint(squared_of(own));
      uint32_t bits = before;
      for (; chosen; chosen &= chosen - 1) {
        bits = min(bits, float_as_uint(squared_distance(point.at, samples[first_lane(chosen)].at)));
      }
      if (bits != before) *squared(own) = uint_as_float(bits);
      return warp_max(far_key(uint_as_float(bits), point.index));
    } else {
      const Node child = tree.node(Level - 1, own);
      Key key = key_of(Level - 1, own);
      unsigned reaching = 0;
      for (; chosen; chosen &= chosen - 1) {
        if (reaches(samples[first_lane(chosen)].at, child, key)) reaching |= chosen & -chosen;
      }
      for (unsigned lanes = warp_ballot(reaching); lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes);
        const Key fallen = add<Level - 1>(node * kWarpSize + lane, samples, warp_shuffle(reaching, lane));
        if (lane == lane_id()) key = fallen;
      }
      if (reaching) *farthest(Level - 1, own) = key;
      return warp_max(key);
    }
  }
};

// A thread's subtree. Neighbours go to different warps, which so share the work that one sample makes.
class Subtrees {
 public:
  __device__ explicit Subtrees(const Walker& walker)
      : walker_(walker), level_(level_with(kContestBlock, walker.tree.rows.size)) {
    const Tree& tree = walker.tree;
    for (int k = threadIdx.x; k < tree.rows.size; k += kContestBlock) {
      *walker.squared(k) = first_distance(tree.point(k));
    }
    for (int level = 0; level < level_; ++level) {
      for (int node = threadIdx.x; node < tree.count(level); node += kContestBlock) {
        *walker.farthest(level, node) = first_far_key(tree.node(level, node).lowest_index);
      }
    }
    key_ = first_far_key(tree.node(level_, dealt_index()).lowest_index);
  }

  __device__ Key greatest_key() const {
    const Key ours = warp_max(key_);
    if (lane_id() == 0) walker_.round.of_warp[threadIdx.x / kWarpSize] = ours;
    __syncthreads();
    return warp_max(walker_.round.of_warp[lane_id()]);
  }

  // Returns how many points were listed, or some number over kCandidates.
  __device__ int list(Key floor) const {
    __syncthreads();  // the last count has been read
    if (threadIdx.x == 0) walker_.round.listed = 0;
    __syncthreads();
    with_constant<0, kHighestSubtree>(level_, [&](auto level) {
      unsigned lanes = warp_ballot(key_ >= floor);
      while (lanes && walker_.list<level()>(node_of(first_lane(lanes)), floor)) lanes &= lanes - 1;
    });
    __syncthreads();
    return walker_.round.listed;
  }

  __device__ void add(const Point* samples, int count) {
    with_constant<0, kHighestSubtree>(level_, [&](auto level) {
      for (unsigned lanes = warp_ballot(key_ >= kMinApart); lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes);
        const Node node = walker_.tree.node(level(), node_of(lane));
        Key key = warp_shuffle(key_, lane);
        for (int first = 0; first < count; first += kWarpSize) {
          const int own = first + lane_id();
          const unsigned chosen = warp_ballot(own < count && reaches(samples[own].at, node, key));
          if (chosen) key = walker_.add<level()>(node_of(lane), samples + first, chosen);
        }
        if (lane == lane_id()) key_ = key;
      }
    });
  }

 private:
  // That lane's dealt_index().
  __device__ static int node_of(int lane) { return lane * kWarpSize + threadIdx.x / kWarpSize; }

  const Walker& walker_;
  const int level_;
  Key key_;
};

// How far under the greatest key to put the next round's floor. Around each of the points that are farthest
// locally, the count above the floor grows with the square of this depth, and such points grow in proportion.
__device__ Key deepen(Key depth, int listed) {
  constexpr float kAim = 0.85f * kCandidates, kDeepest = 0x1p62f;
  return Key(fminf(float(depth + 1) * cbrtf(kAim / listed), kDeepest));
}

__global__ void __launch_bounds__(kContestBlock)
    sample_large_clouds(const Farthest op, const __grid_constant__ Forest forest,
                        const __grid_constant__ State state) {
  // A float's bits hold 23 of mantissa, so this is about a quarter of the squared distance.
  constexpr Key kFirstDepth = kMinApart << 21;
  __shared__ Round round;
  const Tree tree(forest, blockIdx.x);
  const Rows samples = op.samples.rows(tree.cloud);
  if (samples.size == 0) return;
  const Walker walker = {tree, state, round};
  Subtrees subtrees(walker);

  int picked = 0;
  for (Key depth = 0, top; (top = subtrees.greatest_key()) >= kMinApart;) {
    depth = vmin(depth, top - kMinApart);
    int listed;
    while ((listed = subtrees.list(top - depth)) > kCandidates) depth /= 2;  // at depth 0 there is one
    Candidate own[] = {Candidate::none()};
    if (const int slot = dealt_index(); slot < listed)
      own[0] = {round.points[slot], float_as_uint(round.squared[slot])};
    const int count =
        round.contest.run(own, samples.size - picked, top - depth,
                          [&](int order, const Point& sample) { round.points[order] = sample; });
    __syncthreads();
    for (int k = threadIdx.x; k < count; k += kContestBlock) {
      op.write(tree.cloud, samples.begin + picked + k, round.points[k].index);
    }
    depth = picked ? deepen(depth, listed) : kFirstDepth;
    if ((picked += count) == samples.size) return;
    subtrees.add(round.points, count);
  }
  fill_up(op, tree.cloud, picked);
}

}  // namespace

template <>
size_t Kernels<Cuda>::farthest(const Farthest& op, void* workspace) const {
  const Clouds& clouds = op.points.clouds;
  Arena arena(workspace);
  if (clouds.largest <= kSmallCloud) {
    if (workspace) Stream(device).launch_blocks(sample_small_clouds, clouds.count, kContestBlock, op);
    return arena.used();
  }
  const Forest forest(arena, clouds);
  const State state(arena, clouds);
  if (!workspace) return arena.used();
  const Stream stream(device);
  forest.build(stream, op.points.positions);
  stream.launch_blocks(sample_large_clouds, clouds.count, kContestBlock, op, forest, state);
  return arena.used();
}

}  // namespace rk::pointops
