// kNN, ball query and farthest point sampling by brute force on the CPU, eight points to a vector.
#include "pointops/ieee_cpu.h"
// Only after the rounding is set.
#include <algorithm>

#include "core/runner_cpu.h"
#include "pointops/brute_force.h"
#include "pointops/top_k_cpu.h"

namespace rk::pointops {

using namespace cpu;

namespace {

constexpr int kGroupsPerTask = 8;

template <int Norm>
void find_nearest(const QueryGroup& group) {
  const NeighborSearch& op = group.search.op;
  const int base = op.points.index_base(group.cloud);
  Key last[kGroupSize] = {};
  for (int done = 0; done < op.k; done += vmin(TopK::kMaxSize, op.k - done)) {
    const int wanted = vmin(TopK::kMaxSize, op.k - done);
    const auto start = [&](int k) { return TopK(wanted, done ? last[k] + 1 : 0); };
    TopK best[kGroupSize] = {start(0), start(1), start(2), start(3)};
    for (int row = 0; row < group.search.points.size && done < group.search.points.size; row += kLanes) {
      const auto distances = group.distances<Norm, VFloat>(row);
      for (int k = 0; k < kGroupSize; ++k) {
        const VFloat distance = distances.values[k];
        if (const VInt near = distance <= key_distance(best[k].worst()); any(near))
          best[k].add(movemask(near), [&](int lane) { return near_key(distance[lane], base + row + lane); });
      }
    }
    for (int k = 0; k < group.size; ++k) {
      for (int slot = 0; slot < wanted; ++slot)
        op.write(group.cloud, group.query(k), done + slot, last[k] = best[k].found(slot));
    }
  }
}

void find_in_ball(const QueryGroup& group) {
  const NeighborSearch& op = group.search.op;
  int counts[kGroupSize] = {}, scanned = 0;
  for (bool more = true; more && scanned < group.search.points.size;) {
    for (const int end = scanned + kTileSize; scanned < end; scanned += kLanes) {
      const auto distances = group.distances<kL2, VFloat>(scanned);
      for (int k = 0; k < kGroupSize; ++k) {
        const VInt hits = distances.values[k] < op.metric.radius2;
        if (!any(hits)) continue;
        for_each_bit(movemask(hits), [&](int lane) {
          if (counts[k] < op.k) op.slots(group.query(k))[counts[k]++] = scanned + lane;
        });
      }
    }
    more = false;
    for (int k = 0; k < kGroupSize; ++k) more |= group.keeps_scanning(k, counts[k], scanned);
  }
  for (int k = 0; k < group.size; ++k)
    std::fill_n(op.slots(group.query(k)) + counts[k], op.k - counts[k], group.padding(k, scanned));
}

void sample_cloud(const TiledFps& fps, int cloud) {
  const int size = fps.points.padded_size;
  const float* dist2 = fps.distances(cloud);
  int *samples = fps.samples(cloud), picked = 0;
  float farthest = 0.f;
  for (int row = 0; row < size; ++row) farthest = vmax(farthest, fps.init(cloud, row));
  for (; picked < fps.op.count && farthest > 0.f; ++picked) {
    int row = 0;
    while (!any(load(dist2 + row) == farthest)) row += kLanes;
    const int sample = samples[picked] = row + __builtin_ctz(movemask(load(dist2 + row) == farthest));
    VFloat maxima = {};
    for (row = 0; row < size; row += kLanes)
      maxima = vmax(maxima, fps.add_sample<VFloat>(cloud, row, sample));
    farthest = 0.f;
    for (int lane = 0; lane < kLanes; ++lane) farthest = vmax(farthest, float(maxima[lane]));
  }
  std::fill(samples + picked, samples + fps.op.count, picked ? samples[0] : 0);
}

}  // namespace

template <>
size_t NeighborKernels<Cpu>::brute_force_search(const NeighborSearch& op, void* workspace) const {
  Arena arena(workspace);
  const TiledSearch search(arena, op);
  if (!workspace) return arena.used();
  search.fill(CpuRunner(device, op.dims));
  parallel_ranges(device.threads, search.groups(), kGroupsPerTask, [&](int begin, int end) {
    enable_subnormals();
    for (int index = begin; index < end; ++index) {
      const QueryGroup group(search, index);
      if (op.metric.ball) {
        find_in_ball(group);
      } else {
        op.metric.norm == kL1 ? find_nearest<kL1>(group) : find_nearest<kL2>(group);
      }
    }
  });
  return arena.used();
}

template <>
size_t NeighborKernels<Cpu>::farthest_point_sample(const BruteForceFps& op, void* workspace) const {
  Arena arena(workspace);
  const TiledFps fps(arena, op);
  if (!workspace) return arena.used();
  fps.points.fill(CpuRunner(device, op.dims), op.points.positions);
  parallel_for(device.threads, fps.points.count, [&](int cloud) {
    enable_subnormals();
    sample_cloud(fps, cloud);
  });
  return arena.used();
}

}  // namespace rk::pointops
