// Farthest points on the CPU. Each node knows its farthest point, and a new sample enters only the nodes
// whose box is nearer to it than that. Clouds are sampled in parallel.
#include "pointops/exact_cpu.h"
#include "pointops/kdtree_cpu.h"

namespace rk::pointops {

using namespace cpu;

namespace {

// Squared distances to the nearest sample: of a leaf's points, and of each child's farthest.
struct LeafState {
  float squared[kLeafSize];
};
struct BranchState {
  float squared[kLanes];
  uint32_t index[kLanes];

  void set(int child, Key key) { squared[child] = distance_of(key), index[child] = far_index(key); }
};
using State = Levels<LeafState, BranchState>;

template <int Size>
Key farthest_of(const float* squared, const uint32_t* index) {
  int most = 0;
  for (int k = 0; k < Size; ++k) most = vmax(most, int(float_as_uint(squared[k])));
  uint32_t lowest = kNone;
  for (int k = 0; k < Size; ++k)
    lowest = vmin(lowest, index[k] | -uint32_t(int(float_as_uint(squared[k])) != most));
  return far_key(uint_as_float(most), lowest);
}

struct Sampler {
  Tree tree;
  State state;

  // Each of these returns the key of the node's farthest point.
  Key start(int size) const {
    for (int leaf = 0; leaf < runs_in(size, kLeafBits); ++leaf) {
      for (int k = 0; k < kLeafSize; ++k) {
        state.leaves[leaf].squared[k] = first_distance(tree.leaves[leaf].point(k));
      }
    }
    const int top = root_level(size);
    for (int level = 1; level <= top; ++level) {
      for (int node = 0; node < runs_in(size, bits_at(level)); ++node) {
        for (int k = 0; k < kLanes; ++k) {
          state.branches[level][node].set(k, first_far_key(tree.branches[level][node].lowest_index[k]));
        }
      }
    }
    return farthest_of<kLanes>(state.branches[top]->squared, state.branches[top]->index);
  }

  template <int Level>
  Key add(int node, const Float3& sample) const {
    if constexpr (Level == 0) {
      const Leaf& leaf = tree.leaves[node];
      float* squared = state.leaves[node].squared;
      for (int k = 0; k < kLeafSize; k += kLanes) {
        store(squared + k, vmin(squared_distance(leaf.at.lanes(k), sample), load(squared + k)));
      }
      return farthest_of<kLeafSize>(squared, leaf.index);
    } else {
      BranchState& own = state.branches[Level][node];
      for_each_bit(movemask(tree.branches[Level][node].squared_gaps(sample) < load(own.squared)),
                   [&](int k) { own.set(k, add<Level - 1>(node * kLanes + k, sample)); });
      return farthest_of<kLanes>(own.squared, own.index);
    }
  }
};

void sample_cloud(const Farthest& op, const Sampler& sampler, int cloud) {
  const int size = op.points.clouds.rows(cloud).size, top = root_level(size);
  const Rows samples = op.samples.rows(cloud);
  if (samples.size == 0) return;
  int picked = 0;
  for (Key key = sampler.start(size); picked < samples.size && key >= kMinApart; ++picked) {
    op.write(cloud, samples.begin + picked, far_index(key));
    const Float3 sample = Point::read(op.points.positions, far_index(key)).at;
    key = with_constant<0, kHighestLevel>(top, [&](auto level) { return sampler.add<level()>(0, sample); });
  }
  std::fill(op.index + samples.begin + picked, op.index + samples.end(), op.filler(cloud, picked));
}

}  // namespace

template <>
size_t Kernels<Cpu>::farthest(const Farthest& op, void* workspace) const {
  const Clouds& clouds = op.points.clouds;
  Arena arena(workspace);
  const Tree forest = Tree::take(arena, clouds);
  const State state = State::take(arena, clouds);
  if (!workspace) return arena.used();
  build(device.threads, op.points, forest);
  parallel_for(device.threads, clouds.count, [&](int cloud) {
    keep_subnormals();
    sample_cloud(op, {forest.of_cloud(clouds, cloud), state.of_cloud(clouds, cloud)}, cloud);
  });
  return arena.used();
}

}  // namespace rk::pointops
