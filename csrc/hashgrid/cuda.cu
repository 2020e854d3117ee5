// The multiresolution hash encoding on the GPU, where the cost is the number of cache sectors accessed.
//
// The first axis has the hash multiplier 1, so two corners that differ only along it are nearly always in one
// sector, hashed or not. Two neighbouring lanes therefore share a point, one for each side of that axis, and
// their loads and atomics coalesce.
//
// A pair of lanes takes a sector's worth of its point's features. All the points take one such slice before
// any takes the next, so that only a few levels of one table need stay in the cache.
#include <algorithm>
#include <bit>

#include "core/accumulate.cuh"
#include "hashgrid/math.h"

namespace rk::hashgrid {
namespace {

constexpr int kSliceFloats = 8, kPointsPerBlock = kBlockSize / 2;

// Consecutive levels, as a kernel's argument. There is a launch for each such group.
struct LevelGroup {
  static constexpr int kMaxLevels = 32;

  const float *x, *directions;
  size_t table_stride;
  int points;
  int packs;                                 // in a row
  int first_pack, group_packs, total_packs;  // of a point's features
  Level levels[kMaxLevels];

  __device__ int level_count() const { return group_packs / packs; }
};

template <class Launch>
void for_each_level_group(const Inputs& in, int width, Launch launch) {
  const int packs = in.channels / width, levels = int(in.levels.size());
  for (int first = 0; first < levels; first += LevelGroup::kMaxLevels) {
    const int count = vmin(levels - first, LevelGroup::kMaxLevels);
    LevelGroup group = {in.x,  in.directions, in.table_stride, in.points,
                        packs, first * packs, count * packs,   levels * packs};
    std::copy_n(in.levels.begin() + first, count, group.levels);
    launch(group);
  }
}

// A point in registers, with its direction if it has one.
template <int D, bool Directional>
struct Point {
  float x[D], direction[D];

  __device__ void load(const LevelGroup& group, size_t index) {
    for (int d = 0; d < D; ++d) {
      x[d] = __ldg(group.x + index * D + d);
      direction[d] = Directional ? __ldg(group.directions + index * D + d) : 0.f;
    }
  }

  __device__ Cell<D, Directional> cell(const Level& level) const { return {level, x, direction}; }
};

// A lane's part of the work: one side of one point's slice. Blocks are numbered by table, then by slice, then
// by point.
template <int D, int Width, bool Directional>
struct Slice {
  static constexpr int kPacks = kSliceFloats / Width;

  Point<D, Directional> point;
  int side, first_pack;
  size_t table_start, point_index;
  bool active;

  __device__ explicit Slice(const LevelGroup& group) : side(threadIdx.x % 2) {
    const unsigned blocks = (unsigned(group.points) + kPointsPerBlock - 1) / kPointsPerBlock;
    const unsigned slices = (group.group_packs + kPacks - 1) / kPacks, pass = blockIdx.x / blocks,
                   table_index = pass / slices;
    const int in_table = (blockIdx.x - pass * blocks) * kPointsPerBlock + threadIdx.x / 2;
    active = in_table < group.points, first_pack = (pass - table_index * slices) * kPacks;
    table_start = table_index * group.table_stride;
    point_index = size_t(table_index) * group.points + min(in_table, group.points - 1);
    point.load(group, point_index);
  }

  static int blocks(const LevelGroup& group, int batch) {
    return batch * ceil_div(group.group_packs, kPacks) * ceil_div(group.points, kPointsPerBlock);
  }

  // The index of one of the slice's packs among all the features.
  __device__ size_t feature_index(const LevelGroup& group, int k) const {
    return point_index * group.total_packs + group.first_pack + first_pack + k;
  }

  // Calls visit(k, index in the table, weight) for each pack of the slice and each corner on this side.
  template <class Visit>
  __device__ void for_each_corner(const LevelGroup& group, Visit visit) const {
    int level_index = first_pack / group.packs, pack = first_pack - level_index * group.packs;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (first_pack + k >= group.group_packs) return;
      const Level& level = group.levels[level_index];
      const auto cell = point.cell(level);
      if (cell.valid) {
#pragma unroll
        for (int pair = 0; pair < cell.kCorners; pair += 2) {
          visit(k, size_t(cell.row(level, pair | side)) * group.packs + pack, cell.weight(pair | side));
        }
      }
      if (++pack == group.packs) pack = 0, ++level_index;
    }
  }
};

template <int Width>
using CudaVector = std::conditional_t<Width == 1, float, std::conditional_t<Width == 2, float2, float4>>;

// Loads a pack of a table in one instruction, through the read-only cache.
template <int Width, class Value>
__device__ Pack<Width> load_pack(const Pack<Width, Value>* from) {
  using Bits =
      std::conditional_t<sizeof *from == 2, unsigned short, CudaVector<sizeof *from / sizeof(float)>>;
  return std::bit_cast<Pack<Width, Value>>(__ldg(reinterpret_cast<const Bits*>(from))).to_float();
}

// Features are used once, so they should not push the tables out of the cache.
template <int Width>
__device__ Pack<Width> load_streaming(const Pack<Width>* from) {
  return std::bit_cast<Pack<Width>>(__ldcs(reinterpret_cast<const CudaVector<Width>*>(from)));
}

template <int Width>
__device__ void store_streaming(Pack<Width>* to, const Pack<Width>& value) {
  __stcs(reinterpret_cast<CudaVector<Width>*>(to), std::bit_cast<CudaVector<Width>>(value));
}

template <int D, int Width, bool Directional, class Value>
__global__ void __launch_bounds__(kBlockSize)
    encode_kernel(const __grid_constant__ LevelGroup group, const Value* tables, Pack<Width>* features) {
  const Slice<D, Width, Directional> slice(group);
  const auto* table = as_packs<Width>(tables + slice.table_start);
  Pack<Width> sums[slice.kPacks] = {};
  slice.for_each_corner(
      group, [&](int k, size_t index, float weight) { sums[k].add(load_pack(table + index), weight); });
  // Each lane totals and stores every other pack.
#pragma unroll
  for (int k = 0; k < slice.kPacks; k += 2) {
    Pack<Width> total;
    for (int c = 0; c < Width; ++c) {
      const float even = sums[k].values[c], odd = sums[k + 1].values[c];
      total.values[c] = (slice.side ? odd : even) + __shfl_xor_sync(kFullMask, slice.side ? even : odd, 1);
    }
    if (slice.active && slice.first_pack + k + slice.side < group.group_packs) {
      store_streaming(features + slice.feature_index(group, k + slice.side), total);
    }
  }
}

template <int D, int Width, bool Directional, class Accumulator>
__global__ void __launch_bounds__(kBlockSize)
    backward_tables_kernel(const __grid_constant__ LevelGroup group, const Pack<Width>* grad,
                           Accumulator tables) {
  const Slice<D, Width, Directional> slice(group);
  if (!slice.active) return;
  Pack<Width> grad_features[slice.kPacks];
#pragma unroll
  for (int k = 0; k < slice.kPacks; ++k) {
    if (slice.first_pack + k < group.group_packs)
      grad_features[k] = load_streaming(grad + slice.feature_index(group, k));
  }
  slice.for_each_corner(group, [&](int k, size_t index, float weight) {
    Pack<Width> term = {};
    term.add(grad_features[k], weight);
    tables.add(slice.table_start + index * Width, std::bit_cast<CudaVector<Width>>(term));
  });
}

// The points' gradient, with a thread for each point. Later level groups add to what the first wrote.
template <int D, int Width, bool Directional, class Value>
__global__ void __launch_bounds__(kBlockSize)
    backward_points_kernel(const __grid_constant__ LevelGroup group, int batch, const Value* tables,
                           const Pack<Width>* grad, float* grad_x) {
  const size_t index = thread_index();
  if (index >= size_t(batch) * group.points) return;
  const auto* table = as_packs<Width>(tables + index / group.points * group.table_stride);
  Point<D, Directional> point;
  point.load(group, index);
  float sum[D];
  for (int d = 0; d < D; ++d) sum[d] = group.first_pack ? grad_x[index * D + d] : 0.f;
  grad += index * group.total_packs + group.first_pack;
  for (int level_index = 0; level_index < group.level_count(); ++level_index) {
    const Level& level = group.levels[level_index];
    const auto cell = point.cell(level);
    if (!cell.valid) continue;
#pragma unroll 1
    for (int k = 0; k < group.packs; ++k) {
      const Pack<Width> grad_features = grad[level_index * group.packs + k];
#pragma unroll
      for (int corner = 0; corner < cell.kCorners; ++corner) {
        const Pack<Width> value = load_pack(table + size_t(cell.row(level, corner)) * group.packs + k);
        cell.add_point_gradient(level, corner, value.dot(grad_features), sum);
      }
    }
  }
  for (int d = 0; d < D; ++d) grad_x[index * D + d] = sum[d];
}

// The launches of the kernels for one choice of their constants.
template <int D, int Width, bool Directional>
struct Launcher {
  using LaneSlice = Slice<D, Width, Directional>;

  const Stream& stream;
  const Inputs& in;

  template <class Value>
  void forward(const Value* tables, float* features) const {
    for_each_level_group(in, Width, [&](const LevelGroup& group) {
      stream.launch_blocks(encode_kernel<D, Width, Directional, Value>, LaneSlice::blocks(group, in.batch),
                           kBlockSize, group, tables, reinterpret_cast<Pack<Width>*>(features));
    });
  }

  template <class Value>
  void backward_points(const Value* tables, const float* grad, float* grad_x) const {
    for_each_level_group(in, Width, [&](const LevelGroup& group) {
      stream.launch(backward_points_kernel<D, Width, Directional, Value>, int64_t(in.batch) * in.points,
                    group, in.batch, tables, as_packs<Width>(grad), grad_x);
    });
  }

  template <class Accumulator>
  void backward_tables(const float* grad, Accumulator tables) const {
    for_each_level_group(in, Width, [&](const LevelGroup& group) {
      stream.launch_blocks(backward_tables_kernel<D, Width, Directional, Accumulator>,
                           LaneSlice::blocks(group, in.batch), kBlockSize, group, as_packs<Width>(grad),
                           tables);
    });
  }
};

template <class Body>
void with_launcher(const Device& device, const Inputs& in, Tables tables, const float* features, Body body) {
  const Stream stream(device);
  with_dims_and_width(in, tables, features, [&](auto d, auto width) {
    if (in.directions) return body(Launcher<d(), width(), true>{stream, in});
    body(Launcher<d(), width(), false>{stream, in});
  });
}

}  // namespace

template <>
void Kernels<Cuda>::forward(const Inputs& in, Tables tables, float* features) const {
  with_launcher(device, in, tables, features, [&](auto launcher) {
    with_storage(tables.type, tables.values, [&](auto* values) { launcher.forward(values, features); });
  });
}

template <>
void Kernels<Cuda>::backward_points(const Inputs& in, Tables tables, const float* grad_features,
                                    float* grad_x) const {
  with_launcher(device, in, tables, grad_features, [&](auto launcher) {
    with_storage(tables.type, tables.values,
                 [&](auto* values) { launcher.backward_points(values, grad_features, grad_x); });
  });
}

template <>
void Kernels<Cuda>::backward_tables(const Inputs& in, void* scratch, const float* grad_features,
                                    float* grad_tables) const {
  with_launcher(device, in, {grad_tables, StorageType::kFloat32}, grad_features, [&](auto launcher) {
    const auto launch = [&](auto tables) { launcher.backward_tables(grad_features, tables); };
    with_accumulators(device, scratch, launch, AccumulatorArray(grad_tables, in.table_values));
  });
}

}  // namespace rk::hashgrid
