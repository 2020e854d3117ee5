// Building the trees. A node is split exactly, by rank along its widest axis, so no outlier or crowd can
// unbalance it. Down to chunks of 1024 points, all nodes of one depth are split together: a radix select
// finds each pivot a digit at a time, and a partition moves the points. A block then finishes each chunk by
// sorting. Atomics decide the order within a child, which no search's result depends on.
#include "pointops/kdtree.cuh"
#include "pointops/warp_sort.cuh"

namespace rk::pointops::cuda {

constexpr int kRadixBits = 8, kDigitValues = 1 << kRadixBits, kDigits = 32 / kRadixBits;

// What the blocks that split one node share. It starts as zeros.
struct Split {
  int counts[kDigits][kDigitValues];  // by each digit, of the keys that begin as the pivot does
  int placed[3];                      // points under, at and over the pivot
  int axis;
};

namespace {

constexpr int kChunkBits = bits_at(1), kChunk = 1 << kChunkBits, kPointsPerThread = kChunk / kBlockSize;
static_assert(kDigitValues == kBlockSize && kChunk == kMaxBlockSize);

__device__ Node node_of(const Point& point) {
  return point.usable() ? Node{point.at, point.index, point.at} : Node::none();
}

// The node around those of all lanes.
__device__ Node warp_union(const Node& node) {
  const auto least = [](float value) { return ordered_value(warp_min(float_to_sort_key(value))); };
  const auto most = [](float value) { return ordered_value(warp_max(float_to_sort_key(value))); };
  return {{least(node.low.x), least(node.low.y), least(node.low.z)},
          warp_min(node.lowest_index),
          {most(node.high.x), most(node.high.y), most(node.high.z)}};
}

// A block's chunk, and the node that holds it after some splits. Points change arrays with each split.
struct Chunk {
  int cloud;
  Rows rows, node;
  int depth = 0;

  __device__ Chunk(const Clouds& clouds, int most_splits) : cloud(clouds.run_owner(blockIdx.x, kChunkBits)) {
    node = clouds.rows(cloud);
    const int skipped = (blockIdx.x - clouds.first_run(cloud, kChunkBits)) * kChunk;
    rows = {node.begin + skipped, vmin(kChunk, node.size - skipped)};
    for (; depth < most_splits && splits_again(); ++depth) {
      node = rows.begin < node.lower().end() ? node.lower() : node.upper();
    }
  }

  __device__ bool splits_again() const { return rows.size > 0 && node.size > kChunk; }
  __device__ const Point* source(const Forest& forest) const {
    return depth % 2 ? forest.spare_points : forest.points;
  }
  __device__ Point* destination(const Forest& forest) const {
    return depth % 2 ? forest.points : forest.spare_points;
  }
  // No two cuts are less than a chunk apart.
  __device__ Split& split(const Forest& forest) const {
    return forest.splits[node.lower().end() >> kChunkBits];
  }
};

// The leading digits of the key at the cut, and how many of the node's keys are under those and share them.
struct Pivot {
  uint32_t digits = 0;
  int under = 0, equal = 0;

  // Each warp works it out from the counts so far.
  __device__ Pivot(const Split& split, int cut, int known) {
    constexpr int kShare = kDigitValues / kWarpSize;
    for (int digit = 0; digit < known; ++digit) {
      int counts[kShare], own = 0;
#pragma unroll
      for (int k = 0; k < kShare; ++k) own += counts[k] = split.counts[digit][lane_id() * kShare + k];
      const int running = warp_inclusive_sum(own);
      const int holder = first_lane(warp_ballot(under + running > cut));
      int before = under + running - own, value = 0, here = counts[0];
#pragma unroll
      for (int k = 1; k < kShare; ++k) {
        if (before + here <= cut) before += here, value = k, here = counts[k];
      }
      digits = digits << kRadixBits | (holder * kShare + warp_shuffle(value, holder));
      under = warp_shuffle(before, holder), equal = warp_shuffle(here, holder);
    }
  }
};

__global__ void read_points(const float* positions, int count, Point* points) {
  if (thread_index() < count) points[thread_index()] = Point::read(positions, thread_index());
}

__global__ void __launch_bounds__(kBlockSize) count_digit(const Forest forest, int depth, int digit) {
  __shared__ int counts[kDigitValues];
  const Chunk chunk(forest.clouds, depth);
  if (!chunk.splits_again()) return;
  Split& split = chunk.split(forest);
  const Point* points = chunk.source(forest);
  counts[threadIdx.x] = 0;
  __syncthreads();

  int axis;
  if (digit == 0) {  // every warp looks at the same sample, so all agree
    const Node box = warp_union(node_of(read_only(points + chunk.node.sample(lane_id()))));
    axis = widest_axis(box.low, box.high);
    if (threadIdx.x == 0 && chunk.rows.begin == chunk.node.begin) split.axis = axis;
  } else {
    axis = split.axis;
  }
  uint32_t keys[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const int row = chunk.rows.begin + vmin<int>(k * kBlockSize + threadIdx.x, chunk.rows.size - 1);
    keys[k] =
        float_to_sort_key(along(read_only(points + row).at, axis)) >> kRadixBits * (kDigits - 1 - digit);
  }
  const Pivot pivot(split, chunk.node.lower().size, digit);
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    if (k * kBlockSize + threadIdx.x < chunk.rows.size && keys[k] >> kRadixBits == pivot.digits) {
      atomicAdd(&counts[keys[k] % kDigitValues], 1);
    }
  }
  __syncthreads();
  if (counts[threadIdx.x]) atomicAdd(&split.counts[digit][threadIdx.x], counts[threadIdx.x]);
}

// Points equal to the pivot go between the others, and so fall on either side of the cut as needed.
__global__ void __launch_bounds__(kBlockSize) partition(const Forest forest, int depth) {
  __shared__ int places[3];
  const Chunk chunk(forest.clouds, depth);
  if (!chunk.splits_again()) return;
  Split& split = chunk.split(forest);
  if (threadIdx.x < 3) places[threadIdx.x] = 0;
  __syncthreads();

  Point points[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const int row = chunk.rows.begin + vmin<int>(k * kBlockSize + threadIdx.x, chunk.rows.size - 1);
    points[k] = read_only(chunk.source(forest) + row);
  }
  const Pivot pivot(split, chunk.node.lower().size, kDigits);
  int sides[kPointsPerThread], ranks[kPointsPerThread];
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    const uint32_t key = float_to_sort_key(along(points[k].at, split.axis));
    sides[k] = (key >= pivot.digits) + (key > pivot.digits);
    ranks[k] = k * kBlockSize + threadIdx.x < chunk.rows.size ? atomicAdd(&places[sides[k]], 1) : -1;
  }
  __syncthreads();
  if (const int side = threadIdx.x; side < 3) {
    const int start = chunk.node.begin + (side > 0) * pivot.under + (side > 1) * pivot.equal;
    places[side] = start + atomicAdd(&split.placed[side], places[side]);
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPointsPerThread; ++k) {
    if (ranks[k] >= 0) chunk.destination(forest)[places[sides[k]] + ranks[k]] = points[k];
  }
}

// Sorts each run of `span` threads' keys. A thread that is a step ahead writes the other half of `room`.
__device__ uint32_t sort_runs(uint32_t key, int span, uint32_t (*room)[kChunk]) {
  key = warp_sort(key);
  int turn = 0;
  for (int size = 2 * kWarpSize; size <= span; size *= 2) {
    for (int top = size / 2; top >= kWarpSize; top /= 2, turn ^= 1) {
      room[turn][threadIdx.x] = key;
      __syncthreads();
      key = keep_in_order(key, room[turn][threadIdx.x ^ (top == size / 2 ? size - 1 : top)], top);
    }
    key = sort_bitonic<kWarpSize>(key);
  }
  return key;
}

// The point's place along the box's widest axis, over its thread. Coarse steps can only make a split worse.
__device__ uint32_t chunk_key(const Point& point, const Node& box) {
  constexpr uint32_t kLastStep = ~0u >> kChunkBits;
  const int axis = widest_axis(box.low, box.high);
  const float share = __saturatef(along(point.at - box.low, axis) / along(box.high - box.low, axis));
  return (point.usable() ? uint32_t(share * kLastStep) : kLastStep) << kChunkBits | threadIdx.x;
}

// A thread for each point. Those past the end have the greatest keys, so they stay there.
__global__ void __launch_bounds__(kChunk) finish_chunks(const Forest forest) {
  __shared__ Point points[kChunk];
  __shared__ Node boxes[kWarpSize];
  __shared__ uint32_t room[2][kChunk];
  const Chunk chunk(forest.clouds, INT_MAX);
  if (chunk.rows.size <= 0) return;
  const int warp = threadIdx.x / kWarpSize, row = chunk.rows.begin + threadIdx.x;
  const bool present = threadIdx.x < chunk.rows.size;
  Point point = present ? chunk.source(forest)[row] : Point::none();
  Node box = warp_union(node_of(point));

  for (int span = kChunk; span > kLeafSize; span /= 2) {
    if (chunk.rows.size <= span / 2) continue;
    __syncthreads();  // the last round's points have been read
    points[threadIdx.x] = point;
    if (lane_id() == 0) boxes[warp] = box;
    __syncthreads();
    const Node around = warp_union(boxes[warp ^ lane_id() % (span / kWarpSize)]);
    point = points[sort_runs(chunk_key(point, around), span, room) % kChunk];
    box = warp_union(node_of(point));
  }
  if (!present) return;
  forest.points[row] = point;
  const Tree tree(forest, chunk.cloud);
  if (lane_id() == 0) forest.nodes[0][tree.place(0, (row - tree.rows.begin) / kLeafSize)] = box;
}

// A warp for each node of a level above the leaves.
__global__ void enclose(const __grid_constant__ Forest forest, int level) {
  const int place = thread_index() / kWarpSize;
  if (place >= forest.clouds.runs(bits_at(level))) return;
  const Tree tree(forest, forest.clouds.run_owner(place, bits_at(level)));
  const Node box = warp_union(tree.node(level - 1, (place - tree.place(level, 0)) * kWarpSize + lane_id()));
  if (lane_id() == 0) forest.nodes[level][place] = box;
}

int splits_for(const Clouds& clouds) { return clouds.largest > kChunk ? ceil_div(clouds.total, kChunk) : 0; }

}  // namespace

Forest::Forest(Arena& arena, const Clouds& clouds)
    : clouds(clouds),
      top(level_with(kWarpSize, clouds.largest)),
      points(arena.allocate<Point>(clouds.total)),
      nodes{} {
  for (int level = 0; level <= top; ++level) nodes[level] = arena.allocate<Node>(clouds.runs(bits_at(level)));
  spare_points = arena.allocate<Point>(splits_for(clouds) ? clouds.total : 0);
  splits = arena.allocate<Split>(splits_for(clouds));
}

void Forest::build(const Stream& stream, const float* positions) const {
  const int chunks = clouds.runs(kChunkBits);
  stream.launch(read_points, clouds.total, positions, clouds.total, points);
  stream.clear(splits, splits_for(clouds) * sizeof(Split));
  for (int depth = 0; runs_in(clouds.largest, kChunkBits + depth) > 1; ++depth) {
    for (int digit = 0; digit < kDigits; ++digit)
      stream.launch_blocks(count_digit, chunks, kBlockSize, *this, depth, digit);
    stream.launch_blocks(partition, chunks, kBlockSize, *this, depth);
  }
  stream.launch_blocks(finish_chunks, chunks, kChunk, *this);
  for (int level = 1; level <= top; ++level) {
    stream.launch(enclose, int64_t(clouds.runs(bits_at(level))) * kWarpSize, *this, level);
  }
}

}  // namespace rk::pointops::cuda
