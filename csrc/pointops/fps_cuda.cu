// Farthest point sampling (FPS) on the GPU, with a block for each cloud. A few large clouds go to
// fps_grid_cuda.cu instead.
//
// Picks are sequential, so what counts is the latency from one to the next. A small cloud is one run of
// BlockFps (fps_block.cuh). A large one is sampled in rounds. Each round collects every point whose key is at
// least some threshold, and runs BlockFps on those until their best falls under it. That is exact, since keys
// only fall: no other point could have won meanwhile. Only then do the round's samples, often hundreds,
// descend the k-d tree, all warps at once, into the nodes whose AABB is nearer to them than the node's
// farthest point is.
#include "pointops/fps_grid.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kSmallPointsPerThread = 2, kMaxSmallCloud = kSmallPointsPerThread * kFpsBlockSize,
              kMaxCandidates = kFpsBlockSize;

// The subtrees are the nodes of the lowest level that has no more of them than the block has threads. Each
// belongs to one warp throughout, so the tree's state needs neither atomics nor barriers.
constexpr int kMaxSubtreeLevel = 4;
static_assert((int64_t(kFpsBlockSize) << level_bits(kMaxSubtreeLevel)) > INT_MAX);

// Pads a cloud's samples after the first `picked`.
__device__ void pad_samples(const Fps& op, int cloud, int picked) {
  const RowRange samples = op.samples.rows(cloud);
  __syncthreads();  // the first sample has been written
  for (int k = picked + threadIdx.x; k < samples.size; k += blockDim.x) {
    op.index[samples.begin + k] = op.padding_index(cloud, picked);
  }
}

__global__ void __launch_bounds__(kFpsBlockSize) fps_small_kernel(const Fps op) {
  __shared__ BlockFps block_fps;
  const int cloud = blockIdx.x;
  const RowRange rows = op.points.clouds.rows(cloud), samples = op.samples.rows(cloud);
  Candidate own[kSmallPointsPerThread];
#pragma unroll
  for (int k = 0; k < kSmallPointsPerThread; ++k) {
    const int index = k * kFpsBlockSize + transposed_thread_index();
    const Point point =
        index < rows.size ? Point::read(op.points.positions, rows.begin + index) : Point::none();
    own[k] = {point, float_as_uint(initial_distance(point))};
  }
  const int picked = block_fps.run(own, samples.size, kMinPositiveKey, [&](int order, const Point& sample) {
    op.write(cloud, samples.begin + order, sample.index);
  });
  pad_samples(op, cloud, picked);
}

// Each point's squared distance to its nearest sample, in the trees' order, and each node's greatest key.
struct State {
  float* dist2;
  Key* farthest[kMaxSubtreeLevel];

  State(Arena& arena, const Clouds& clouds) : dist2(arena.allocate<float>(clouds.total)), farthest{} {
    for (int level = 0; level < lowest_level_with_at_most(kFpsBlockSize, clouds.max_size); ++level) {
      farthest[level] = arena.allocate<Key>(clouds.runs(level_bits(level)));
    }
  }
};

// A block's shared memory.
struct SharedStorage {
  BlockFps block_fps;
  Point points[kMaxCandidates];  // the candidates as they are collected, and then the samples
  float dist2[kMaxCandidates];
  Key warp_keys[kWarpSize];
  int num_candidates;
};

// Whether a sample can lower the distance of any of a node's points.
__device__ bool may_update(const Float3& sample, const Node& node, Key farthest) {
  return float_as_uint(node.squared_distance_to_box(sample)) < key_distance_bits(farthest);
}

// A warp's traversals of a cloud's tree.
struct WarpTraversal {
  const KdTree& tree;
  const State& state;
  SharedStorage& storage;

  __device__ Key* farthest(int level, int node) const {
    return state.farthest[level] + tree.node_index(level, node);
  }
  __device__ Key node_key(int level, int node) const {
    return node < tree.count(level) ? *farthest(level, node) : 0;
  }
  __device__ float* dist2(int k) const { return state.dist2 + tree.rows.begin + k; }
  __device__ float dist2_or_zero(int k) const { return k < tree.rows.size ? *dist2(k) : 0.f; }

  // Collects the node's points with keys from `threshold` on. Returns false once there are too many.
  template <int Level>
  __device__ bool collect(int node, Key threshold) const {
    const int own = node * kWarpSize + lane_id();
    if constexpr (Level == 0) {
      const Point point = tree.point(own);
      const float distance = dist2_or_zero(own);
      const bool selected = far_key(distance, point.index) >= threshold;
      const unsigned lanes = warp_ballot(selected);
      const int first =
          warp_shuffle(lane_id() == 0 ? atomicAdd(&storage.num_candidates, __popc(lanes)) : 0, 0);
      if (first + __popc(lanes) > kMaxCandidates) return false;
      if (const int slot = first + __popc(lanes & lanemask_lt()); selected) {
        storage.points[slot] = point, storage.dist2[slot] = distance;
      }
    } else {
      for (unsigned lanes = warp_ballot(node_key(Level - 1, own) >= threshold); lanes; lanes &= lanes - 1) {
        if (!collect<Level - 1>(node * kWarpSize + first_lane(lanes), threshold)) return false;
      }
    }
    return true;
  }

  // Adds those of 32 samples that have a bit in `sample_mask` to a node, and returns its new greatest key.
  template <int Level>
  __device__ Key add_samples(int node, const Point* samples, unsigned sample_mask) const {
    const int own = node * kWarpSize + lane_id();
    if constexpr (Level == 0) {
      const Point point = tree.point(own);
      const uint32_t before = float_as_uint(dist2_or_zero(own));
      uint32_t bits = before;
      for (; sample_mask; sample_mask &= sample_mask - 1) {
        bits = min(
            bits, float_as_uint(squared_distance(point.position, samples[first_lane(sample_mask)].position)));
      }
      if (bits != before) *dist2(own) = uint_as_float(bits);
      return warp_max(far_key(uint_as_float(bits), point.index));
    } else {
      const Node child = tree.node(Level - 1, own);
      Key key = node_key(Level - 1, own);
      unsigned updating = 0;
      for (; sample_mask; sample_mask &= sample_mask - 1) {
        if (may_update(samples[first_lane(sample_mask)].position, child, key))
          updating |= sample_mask & -sample_mask;
      }
      for (unsigned lanes = warp_ballot(updating); lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes);
        const Key new_key =
            add_samples<Level - 1>(node * kWarpSize + lane, samples, warp_shuffle(updating, lane));
        if (lane == lane_id()) key = new_key;
      }
      if (updating) *farthest(Level - 1, own) = key;
      return warp_max(key);
    }
  }
};

// The block's subtrees, one for each thread. Neighbours go to different warps, to spread a sample's work.
class Subtrees {
 public:
  __device__ explicit Subtrees(const WarpTraversal& traversal)
      : traversal_(traversal), level_(lowest_level_with_at_most(kFpsBlockSize, traversal.tree.rows.size)) {
    const KdTree& tree = traversal.tree;
    for (int k = threadIdx.x; k < tree.rows.size; k += kFpsBlockSize) {
      *traversal.dist2(k) = initial_distance(tree.point(k));
    }
    for (int level = 0; level < level_; ++level) {
      for (int node = threadIdx.x; node < tree.count(level); node += kFpsBlockSize) {
        *traversal.farthest(level, node) = initial_far_key(tree.node(level, node).min_index);
      }
    }
    key_ = initial_far_key(tree.node(level_, transposed_thread_index()).min_index);
  }

  __device__ Key max_key() const {
    const Key warp_best = warp_max(key_);
    if (lane_id() == 0) traversal_.storage.warp_keys[threadIdx.x / kWarpSize] = warp_best;
    __syncthreads();
    return warp_max(traversal_.storage.warp_keys[lane_id()]);
  }

  // Collects the round's candidates. Returns how many, or some number over kMaxCandidates.
  __device__ int collect(Key threshold) const {
    __syncthreads();  // the last count has been read
    if (threadIdx.x == 0) traversal_.storage.num_candidates = 0;
    __syncthreads();
    with_constant<0, kMaxSubtreeLevel>(level_, [&](auto level) {
      unsigned lanes = warp_ballot(key_ >= threshold);
      while (lanes && traversal_.collect<level()>(subtree_of_lane(first_lane(lanes)), threshold))
        lanes &= lanes - 1;
    });
    __syncthreads();
    return traversal_.storage.num_candidates;
  }

  __device__ void add_samples(const Point* samples, int count) {
    with_constant<0, kMaxSubtreeLevel>(level_, [&](auto level) {
      for (unsigned lanes = warp_ballot(key_ >= kMinPositiveKey); lanes; lanes &= lanes - 1) {
        const int lane = first_lane(lanes);
        const Node node = traversal_.tree.node(level(), subtree_of_lane(lane));
        Key key = warp_shuffle(key_, lane);
        for (int first = 0; first < count; first += kWarpSize) {
          const int own = first + lane_id();
          const unsigned sample_mask =
              warp_ballot(own < count && may_update(samples[own].position, node, key));
          if (sample_mask)
            key = traversal_.add_samples<level()>(subtree_of_lane(lane), samples + first, sample_mask);
        }
        if (lane == lane_id()) key_ = key;
      }
    });
  }

 private:
  // That lane's transposed_thread_index().
  __device__ static int subtree_of_lane(int lane) { return lane * kWarpSize + threadIdx.x / kWarpSize; }

  const WarpTraversal& traversal_;
  const int level_;
  Key key_;
};

// How far under the greatest key to put the next round's threshold. Around each locally farthest point, the
// count above the threshold grows with the square of this margin, and the number of such points in
// proportion.
__device__ Key next_margin(Key margin, int num_candidates) {
  constexpr float kTargetCandidates = 0.85f * kMaxCandidates, kMaxMargin = 0x1p62f;
  return Key(fminf(float(margin + 1) * cbrtf(kTargetCandidates / num_candidates), kMaxMargin));
}

__global__ void __launch_bounds__(kFpsBlockSize)
    fps_large_kernel(const Fps op, const __grid_constant__ KdForest forest,
                     const __grid_constant__ State state) {
  // A float's bits hold 23 of mantissa, so this is about a quarter of the squared distance.
  constexpr Key kFirstMargin = kMinPositiveKey << 21;
  __shared__ SharedStorage storage;
  const KdTree tree(forest, blockIdx.x);
  const RowRange samples = op.samples.rows(tree.cloud);
  if (samples.size == 0) return;
  const WarpTraversal traversal = {tree, state, storage};
  Subtrees subtrees(traversal);

  int picked = 0;
  for (Key margin = 0, top; (top = subtrees.max_key()) >= kMinPositiveKey;) {
    margin = vmin(margin, top - kMinPositiveKey);
    int num_candidates;
    while ((num_candidates = subtrees.collect(top - margin)) > kMaxCandidates)
      margin /= 2;  // a margin of 0 leaves one
    Candidate own[] = {Candidate::none()};
    if (const int slot = transposed_thread_index(); slot < num_candidates)
      own[0] = {storage.points[slot], float_as_uint(storage.dist2[slot])};
    const int count =
        storage.block_fps.run(own, samples.size - picked, top - margin,
                              [&](int order, const Point& sample) { storage.points[order] = sample; });
    __syncthreads();
    for (int k = threadIdx.x; k < count; k += kFpsBlockSize) {
      op.write(tree.cloud, samples.begin + picked + k, storage.points[k].index);
    }
    margin = picked ? next_margin(margin, num_candidates) : kFirstMargin;
    if ((picked += count) == samples.size) return;
    subtrees.add_samples(storage.points, count);
  }
  pad_samples(op, tree.cloud, picked);
}

// Whether the whole grid is quicker than a block for each cloud, which takes as long for a sample as for
// about 32 points. The grid has a fixed cost, and then takes all the clouds' points about 16 times as fast.
bool suits_whole_grid(const Fps& op) {
  constexpr int kMinSize = 4096, kSampleCost = 32, kFixedCost = 1 << 15, kSpeedup = 16;
  const Clouds& clouds = op.points.clouds;
  return clouds.count <= GridFps::kMaxClouds && clouds.max_size > kMinSize &&
         clouds.max_size + int64_t(kSampleCost) * op.samples.max_size > kFixedCost + clouds.total / kSpeedup;
}

}  // namespace

template <>
size_t Kernels<Cuda>::farthest_point_sample(const Fps& op, void* workspace) const {
  const Clouds& clouds = op.points.clouds;
  Arena arena(workspace);
  if (clouds.max_size <= kMaxSmallCloud) {
    if (workspace) Stream(device).launch_blocks(fps_small_kernel, clouds.count, kFpsBlockSize, op);
    return arena.used();
  }
  const KdForest forest(arena, clouds);
  const auto sample = [&](auto launch) {
    if (!workspace) return;
    const Stream stream(device);
    forest.build(stream, op.points.positions);
    launch(stream);
  };
  if (suits_whole_grid(op)) {
    const GridFps grid_fps(arena, forest);
    sample([&](const Stream& stream) { grid_fps.run(stream, op, forest); });
  } else {
    const State state(arena, clouds);
    sample([&](const Stream& stream) {
      stream.launch_blocks(fps_large_kernel, clouds.count, kFpsBlockSize, op, forest, state);
    });
  }
  return arena.used();
}

}  // namespace rk::pointops
