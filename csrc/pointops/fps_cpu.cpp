// Farthest point sampling (FPS) on the CPU. Each node of the k-d tree knows its farthest point, and a new
// sample descends only into the nodes whose AABB is nearer to it than that. Clouds are sampled in parallel.
#include "pointops/ieee_cpu.h"
#include "pointops/kdtree_cpu.h"

namespace rk::pointops {

using namespace cpu;

namespace {

// Squared distances to the nearest sample: of a leaf's points, and of each child's farthest.
struct LeafState {
  float dist2[kLeafSize];
};
struct BranchState {
  float dist2[kLanes];
  uint32_t index[kLanes];

  void set(int child, Key key) { dist2[child] = key_distance(key), index[child] = far_index(key); }
};
using State = Levels<LeafState, BranchState>;

template <int Size>
Key farthest_key(const float* dist2, const uint32_t* index) {
  int max_bits = 0;
  for (int k = 0; k < Size; ++k) max_bits = vmax(max_bits, int(float_as_uint(dist2[k])));
  uint32_t min_index = kNoIndex;
  for (int k = 0; k < Size; ++k)
    min_index = vmin(min_index, index[k] | -uint32_t(int(float_as_uint(dist2[k])) != max_bits));
  return far_key(uint_as_float(max_bits), min_index);
}

// One cloud's tree and distances.
struct Sampler {
  KdTree tree;
  State state;

  // Each of these returns the key of the node's farthest point.
  Key init(int size) const {
    for (int leaf = 0; leaf < num_runs(size, kLeafBits); ++leaf) {
      for (int k = 0; k < kLeafSize; ++k) {
        state.leaves[leaf].dist2[k] = initial_distance(tree.leaves[leaf].point(k));
      }
    }
    const int top = root_level(size);
    for (int level = 1; level <= top; ++level) {
      for (int node = 0; node < num_runs(size, level_bits(level)); ++node) {
        for (int k = 0; k < kLanes; ++k) {
          state.branches[level][node].set(k, initial_far_key(tree.branches[level][node].min_index[k]));
        }
      }
    }
    return farthest_key<kLanes>(state.branches[top]->dist2, state.branches[top]->index);
  }

  template <int Level>
  Key add_sample(int node, const Float3& sample) const {
    if constexpr (Level == 0) {
      const Leaf& leaf = tree.leaves[node];
      float* dist2 = state.leaves[node].dist2;
      for (int k = 0; k < kLeafSize; k += kLanes) {
        store(dist2 + k, vmin(squared_distance(leaf.position.lanes(k), sample), load(dist2 + k)));
      }
      return farthest_key<kLeafSize>(dist2, leaf.index);
    } else {
      BranchState& own = state.branches[Level][node];
      for_each_bit(movemask(tree.branches[Level][node].squared_distances_to_boxes(sample) < load(own.dist2)),
                   [&](int k) { own.set(k, add_sample<Level - 1>(node * kLanes + k, sample)); });
      return farthest_key<kLanes>(own.dist2, own.index);
    }
  }
};

void sample_cloud(const Fps& op, const Sampler& sampler, int cloud) {
  const int size = op.points.clouds.rows(cloud).size, top = root_level(size);
  const RowRange samples = op.samples.rows(cloud);
  if (samples.size == 0) return;
  int picked = 0;
  for (Key key = sampler.init(size); picked < samples.size && key >= kMinPositiveKey; ++picked) {
    op.write(cloud, samples.begin + picked, far_index(key));
    const Float3 sample = Point::read(op.points.positions, far_index(key)).position;
    key =
        with_constant<0, kMaxLevel>(top, [&](auto level) { return sampler.add_sample<level()>(0, sample); });
  }
  std::fill(op.index + samples.begin + picked, op.index + samples.end(), op.padding_index(cloud, picked));
}

}  // namespace

template <>
size_t Kernels<Cpu>::farthest_point_sample(const Fps& op, void* workspace) const {
  const Clouds& clouds = op.points.clouds;
  Arena arena(workspace);
  const KdTree forest = KdTree::allocate(arena, clouds);
  const State state = State::allocate(arena, clouds);
  if (!workspace) return arena.used();
  build_kdtrees(device.threads, op.points, forest);
  parallel_for(device.threads, clouds.count, [&](int cloud) {
    enable_subnormals();
    sample_cloud(op, {forest.for_cloud(clouds, cloud), state.for_cloud(clouds, cloud)}, cloud);
  });
  return arena.used();
}

}  // namespace rk::pointops
