// The k-d tree build on the GPU. A node is split exactly, by rank along its widest axis, so no outlier or
// cluster can unbalance it. Down to chunks of 1024 points, all nodes of one depth are split together: a radix
// select finds each pivot a digit at a time, and a partition moves the points. A block then finishes each
// chunk by sorting. Atomics decide the order within a child, which no search's result depends on.
#include "pointops/kdtree.cuh"
#include "pointops/warp_sort.cuh"

namespace rk::pointops::cuda {

constexpr int kRadixBits = 8, kRadix = 1 << kRadixBits, kDigits = 32 / kRadixBits;

// The state that the blocks splitting one node share. It starts as zeros.
struct Split {
  int counts[kDigits][kRadix];  // a histogram of each digit, over the keys with the pivot's prefix
  int side_counts[3];           // points moved so far: under, at and over the pivot
  int axis;
};

namespace {

constexpr int kChunkBits = level_bits(1), kChunkSize = 1 << kChunkBits,
              kPointsPerThread = kChunkSize / kBlockSize;
static_assert(kRadix == kBlockSize && kChunkSize == kMaxBlockSize);

__device__ Node point_bounds(const Point& point) {
  return point.valid() ? Node{point.position, point.index, point.position} : Node::none();
}

// The union of all lanes' nodes.
__device__ Node warp_union(const Node& node) {
  const auto lane_min = [](float value) { return sort_key_to_float(warp_min(float_to_sort_key(value))); };
  const auto lane_max = [](float value) { return sort_key_to_float(warp_max(float_to_sort_key(value))); };
  return {{lane_min(node.low.x), lane_min(node.low.y), lane_min(node.low.z)},
          warp_min(node.min_index),
          {lane_max(node.high.x), lane_max(node.high.y), lane_max(node.high.z)}};
}

// A block's chunk, and the node that holds it after some splits. The points ping-pong between two arrays.
struct Chunk {
  int cloud;
  RowRange rows, node;
  int depth = 0;

  __device__ Chunk(const Clouds& clouds, int max_splits)
      : cloud(clouds.cloud_of_run(blockIdx.x, kChunkBits)) {
    node = clouds.rows(cloud);
    const int offset = (blockIdx.x - clouds.first_run(cloud, kChunkBits)) * kChunkSize;
    rows = {node.begin + offset, vmin(kChunkSize, node.size - offset)};
    for (; depth < max_splits && splits_again(); ++depth) {
      node = rows.begin < node.lower().end() ? node.lower() : node.upper();
    }
  }

  __device__ bool splits_again() const { return rows.size > 0 && node.size > kChunkSize; }
  __device__ const Point* source(const KdForest& forest) const {
    return depth % 2 ? forest.scratch_points : forest.points;
  }
  __device__ Point* destination(const KdForest& forest) const {
    return depth % 2 ? forest.points : forest.scratch_points;
  }
  // No two cuts are less than a chunk apart.
  __device__ Split& split(const KdForest& forest) const {
    return forest.splits[node.lower().end() >> kChunkBits];
  }
};

// The radix select's pivot so far: the leading digits of the key at the cut, and how many of the node's keys
// are under that prefix and equal to it.
struct Pivot {
  uint32_t digits = 0;
  int under = 0, equal = 0;

  // Each warp derives it from the histograms of the first `known` digits.
  __device__ Pivot(const Split& split, int cut, int known) {
    constexpr int kBinsPerLane = kRadix / kWarpSize;
    for (int digit = 0; digit < known; ++digit) {
      int counts[kBinsPerLane], own = 0;
#pragma unroll
      for (int k = 0; k < kBinsPerLane; ++k)
        own += counts[k] = split.counts[digit][lane_id() * kBinsPerLane + k];
      const int running = warp_inclusive_sum(own);
      const int pivot_lane = first_lane(warp_ballot(under + running > cut));
      int before = under + running - own, value = 0, bin_count = counts[0];
#pragma unroll
      for (int k = 1; k < kBinsPerLane; ++k) {
        if (before + bin_count <= cut) before += bin_count, value = k, bin_count = counts[k];
      }
      digits = digits << kRadixBits | (pivot_lane * kBinsPerLane + warp_shuffle(value, pivot_lane));
      under = warp_shuffle(before, pivot_lane), equal = warp_shuffle(bin_count, pivot_lane);
    }
  }
};

__global__ void read_points(const float* positions, int count, Point* points) {
  if (thread_index() < count) points[thread_index()] = Point::read(positions, thread_index());
}

__global__ void __launch_bounds__(kBlockSize)
    radix_select_histogram(const KdForest forest, int depth, int digit) {
  __shared__ int counts[kRadix];
  const Chunk chunk(forest.clouds, depth);
  if (!chunk.splits_again()) return;
  Split& split = chunk.split(forest);
  const Point* points = chunk.source(forest);
  counts[threadIdx.x] = 0;
  __syncthreads();

  int axis;
  if (digit == 0) {  // every warp looks at the same sample, so all agree
    const Node box = warp_union(point_bounds(load_read_only(points + chunk.node.sample(lane_id()))));
    axis = widest_axis(box.low, box.high);
    if (threadIdx.x == 0 && chunk.rows.begin == chunk.node.begin) split.axis = axis;
  } else {
    axis = split.axis;
  }
  uint32_t keys[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const int row = chunk.rows.begin + vmin<int>(k * kBlockSize + threadIdx.x, chunk.rows.size - 1);
    keys[k] = float_to_sort_key(component(load_read_only(points + row).position, axis)) >>
              kRadixBits * (kDigits - 1 - digit);
  }
  const Pivot pivot(split, chunk.node.lower().size, digit);
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    if (k * kBlockSize + threadIdx.x < chunk.rows.size && keys[k] >> kRadixBits == pivot.digits) {
      atomicAdd(&counts[keys[k] % kRadix], 1);
    }
  }
  __syncthreads();
  if (counts[threadIdx.x]) atomicAdd(&split.counts[digit][threadIdx.x], counts[threadIdx.x]);
}

// Partitions each node about its pivot. Points equal to it go between the others, and so fall on either side
// of the cut as needed.
__global__ void __launch_bounds__(kBlockSize) partition(const KdForest forest, int depth) {
  __shared__ int offsets[3];
  const Chunk chunk(forest.clouds, depth);
  if (!chunk.splits_again()) return;
  Split& split = chunk.split(forest);
  if (threadIdx.x < 3) offsets[threadIdx.x] = 0;
  __syncthreads();

  Point points[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const int row = chunk.rows.begin + vmin<int>(k * kBlockSize + threadIdx.x, chunk.rows.size - 1);
    points[k] = load_read_only(chunk.source(forest) + row);
  }
  const Pivot pivot(split, chunk.node.lower().size, kDigits);
  int sides[kPointsPerThread], ranks[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const uint32_t key = float_to_sort_key(component(points[k].position, split.axis));
    sides[k] = (key >= pivot.digits) + (key > pivot.digits);
    ranks[k] = k * kBlockSize + threadIdx.x < chunk.rows.size ? atomicAdd(&offsets[sides[k]], 1) : -1;
  }
  __syncthreads();
  if (const int side = threadIdx.x; side < 3) {
    const int start = chunk.node.begin + (side > 0) * pivot.under + (side > 1) * pivot.equal;
    offsets[side] = start + atomicAdd(&split.side_counts[side], offsets[side]);
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    if (ranks[k] >= 0) chunk.destination(forest)[offsets[sides[k]] + ranks[k]] = points[k];
  }
}

// Bitonic sort of each run of `span` threads' keys. A thread that is a step ahead writes the other buffer.
__device__ uint32_t sort_runs(uint32_t key, int span, uint32_t (*buffers)[kChunkSize]) {
  key = warp_sort(key);
  int parity = 0;
  for (int size = 2 * kWarpSize; size <= span; size *= 2) {
    for (int stride = size / 2; stride >= kWarpSize; stride /= 2, parity ^= 1) {
      buffers[parity][threadIdx.x] = key;
      __syncthreads();
      key = compare_exchange(key, buffers[parity][threadIdx.x ^ (stride == size / 2 ? size - 1 : stride)],
                             stride);
    }
    key = bitonic_merge<kWarpSize>(key);
  }
  return key;
}

// A sort key: the point's quantised coordinate along the AABB's widest axis, above its thread's index.
// Quantisation can only make a split worse, never a search wrong.
__device__ uint32_t chunk_key(const Point& point, const Node& box) {
  constexpr uint32_t kMaxQuantized = ~0u >> kChunkBits;
  const int axis = widest_axis(box.low, box.high);
  const float fraction =
      __saturatef(component(point.position - box.low, axis) / component(box.high - box.low, axis));
  return (point.valid() ? uint32_t(fraction * kMaxQuantized) : kMaxQuantized) << kChunkBits | threadIdx.x;
}

// Splits each chunk down to its leaves, with a thread for each point. Those past the end have the greatest
// keys, so they stay there.
__global__ void __launch_bounds__(kChunkSize) finish_chunks(const KdForest forest) {
  __shared__ Point points[kChunkSize];
  __shared__ Node boxes[kWarpSize];
  __shared__ uint32_t buffers[2][kChunkSize];
  const Chunk chunk(forest.clouds, INT_MAX);
  if (chunk.rows.size <= 0) return;
  const int warp = threadIdx.x / kWarpSize, row = chunk.rows.begin + threadIdx.x;
  const bool active = threadIdx.x < chunk.rows.size;
  Point point = active ? chunk.source(forest)[row] : Point::none();
  Node box = warp_union(point_bounds(point));

  for (int span = kChunkSize; span > kLeafSize; span /= 2) {
    if (chunk.rows.size <= span / 2) continue;
    __syncthreads();  // the last round's points have been read
    points[threadIdx.x] = point;
    if (lane_id() == 0) boxes[warp] = box;
    __syncthreads();
    const Node span_bounds = warp_union(boxes[warp ^ lane_id() % (span / kWarpSize)]);
    point = points[sort_runs(chunk_key(point, span_bounds), span, buffers) % kChunkSize];
    box = warp_union(point_bounds(point));
  }
  if (!active) return;
  forest.points[row] = point;
  const KdTree tree(forest, chunk.cloud);
  if (lane_id() == 0) forest.nodes[0][tree.node_index(0, (row - tree.rows.begin) / kLeafSize)] = box;
}

// Computes the AABBs of one level above the leaves, with a warp for each node.
__global__ void compute_node_bounds(const __grid_constant__ KdForest forest, int level) {
  const int index = thread_index() / kWarpSize;
  if (index >= forest.clouds.runs(level_bits(level))) return;
  const KdTree tree(forest, forest.clouds.cloud_of_run(index, level_bits(level)));
  const Node box =
      warp_union(tree.node(level - 1, (index - tree.node_index(level, 0)) * kWarpSize + lane_id()));
  if (lane_id() == 0) forest.nodes[level][index] = box;
}

int max_split_count(const Clouds& clouds) {
  return clouds.max_size > kChunkSize ? ceil_div(clouds.total, kChunkSize) : 0;
}

}  // namespace

KdForest::KdForest(Arena& arena, const Clouds& clouds)
    : clouds(clouds),
      top(lowest_level_with_at_most(kWarpSize, clouds.max_size)),
      points(arena.allocate<Point>(clouds.total)),
      nodes{} {
  for (int level = 0; level <= top; ++level)
    nodes[level] = arena.allocate<Node>(clouds.runs(level_bits(level)));
  scratch_points = arena.allocate<Point>(max_split_count(clouds) ? clouds.total : 0);
  splits = arena.allocate<Split>(max_split_count(clouds));
}

void KdForest::build(const Stream& stream, const float* positions) const {
  const int chunks = clouds.runs(kChunkBits);
  stream.launch(read_points, clouds.total, positions, clouds.total, points);
  stream.clear(splits, max_split_count(clouds) * sizeof(Split));
  for (int depth = 0; num_runs(clouds.max_size, kChunkBits + depth) > 1; ++depth) {
    for (int digit = 0; digit < kDigits; ++digit)
      stream.launch_blocks(radix_select_histogram, chunks, kBlockSize, *this, depth, digit);
    stream.launch_blocks(partition, chunks, kBlockSize, *this, depth);
  }
  stream.launch_blocks(finish_chunks, chunks, kChunkSize, *this);
  for (int level = 1; level <= top; ++level) {
    stream.launch(compute_node_bounds, int64_t(clouds.runs(level_bits(level))) * kWarpSize, *this, level);
  }
}

}  // namespace rk::pointops::cuda
