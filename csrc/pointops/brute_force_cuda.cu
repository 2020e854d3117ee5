// kNN, ball query and farthest point sampling by brute force on the GPU. In a search a warp serves one group
// of queries, with a lane for each point of a tile. In a sampling a block serves one cloud.
#include "core/runner_cuda.cuh"
#include "pointops/brute_force.h"
#include "pointops/top_k.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kSearchBlockSize = 128, kGroupsPerBlock = kSearchBlockSize / kWarpSize;
static_assert(kTileSize == kWarpSize);

__device__ int group_index() { return blockIdx.x * kGroupsPerBlock + threadIdx.x / kWarpSize; }

template <int Norm>
__global__ void __launch_bounds__(kSearchBlockSize) find_nearest(const __grid_constant__ TiledSearch search) {
  if (group_index() >= search.groups()) return;
  const QueryGroup group(search, group_index());
  const NeighborSearch& op = search.op;
  const int base = op.points.index_base(group.cloud);
  WarpTopK best[kGroupSize] = {};
  for (int done = 0; done < op.k; done += kWarpSize) {
    const int wanted = vmin(int(kWarpSize), op.k - done);
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) best[k] = {wanted, done ? best[k].worst + 1 : 0};
    for (int row = lane_id(); row < search.points.padded_size && done < search.points.size;
         row += kTileSize) {
      const auto distances = group.distances<Norm, float>(row);
#pragma unroll
      for (int k = 0; k < kGroupSize; ++k) best[k].add(near_key(distances.values[k], base + row));
    }
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      if (k < group.size && lane_id() < wanted)
        op.write(group.cloud, group.query(k), done + lane_id(), best[k].best);
    }
  }
}

__global__ void __launch_bounds__(kSearchBlockSize) find_in_ball(const __grid_constant__ TiledSearch search) {
  if (group_index() >= search.groups()) return;
  const QueryGroup group(search, group_index());
  const NeighborSearch& op = search.op;
  int counts[kGroupSize] = {}, scanned = 0;
  for (bool more = true; more && scanned < search.points.size;) {
    const int row = scanned + lane_id();
    const auto distances = group.distances<kL2, float>(row);
    scanned += kTileSize, more = false;
#pragma unroll
    for (int k = 0; k < kGroupSize; ++k) {
      const bool hit = distances.values[k] < op.metric.radius2;
      const unsigned hits = warp_ballot(hit);
      const int slot = counts[k] + __popc(hits & lanemask_lt());
      if (hit && slot < op.k) op.slots(group.query(k))[slot] = row;
      counts[k] += __popc(hits);
      more |= group.keeps_scanning(k, counts[k], scanned);
    }
  }
#pragma unroll
  for (int k = 0; k < kGroupSize; ++k) {
    for (int slot = counts[k] + lane_id(); k < group.size && slot < op.k; slot += kWarpSize)
      op.slots(group.query(k))[slot] = group.padding(k, scanned);
  }
}

__global__ void __launch_bounds__(kMaxBlockSize) sample_clouds(const __grid_constant__ TiledFps fps) {
  // A warp that is a sample ahead writes the other buffer.
  __shared__ Key warp_keys[2][kMaxBlockSize / kWarpSize];
  const int cloud = blockIdx.x, size = fps.points.size;
  Key key = 0;
  for (int row = threadIdx.x; row < size; row += blockDim.x)
    key = vmax(key, far_key(fps.init(cloud, row), row));
  int picked = 0, first = 0;
  for (; picked < fps.op.count; ++picked) {
    key = warp_max(key);
    if (lane_id() == 0) warp_keys[picked % 2][threadIdx.x / kWarpSize] = key;
    __syncthreads();
    key = warp_max(lane_id() < blockDim.x / kWarpSize ? warp_keys[picked % 2][lane_id()] : Key(0));
    if (key < kMinPositiveKey) break;
    const int sample = far_index(key);
    if (picked == 0) first = sample;
    if (threadIdx.x == 0) fps.samples(cloud)[picked] = sample;
    key = 0;
    for (int row = threadIdx.x; row < size; row += blockDim.x)
      key = vmax(key, far_key(fps.add_sample<float>(cloud, row, sample), row));
  }
  for (int slot = picked + threadIdx.x; slot < fps.op.count; slot += blockDim.x)
    fps.samples(cloud)[slot] = first;
}

}  // namespace

template <>
size_t NeighborKernels<Cuda>::brute_force_search(const NeighborSearch& op, void* workspace) const {
  Arena arena(workspace);
  const TiledSearch search(arena, op);
  if (!workspace) return arena.used();
  search.fill(CudaRunner(device));
  const auto kernel = op.metric.ball          ? &find_in_ball
                      : op.metric.norm == kL1 ? &find_nearest<kL1>
                                              : &find_nearest<kL2>;
  Stream(device).launch_blocks(kernel, ceil_div(search.groups(), kGroupsPerBlock), kSearchBlockSize, search);
  return arena.used();
}

template <>
size_t NeighborKernels<Cuda>::farthest_point_sample(const BruteForceFps& op, void* workspace) const {
  Arena arena(workspace);
  const TiledFps fps(arena, op);
  if (!workspace) return arena.used();
  fps.points.fill(CudaRunner(device), op.points.positions);
  Stream(device).launch_blocks(sample_clouds, fps.points.count, vmin(fps.points.padded_size, kMaxBlockSize),
                               fps);
  return arena.used();
}

}  // namespace rk::pointops
