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

  const float *x, *tables;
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
    LevelGroup group = {in.x,  in.tables,     in.table_stride, in.points,
                        packs, first * packs, count * packs,   levels * packs};
    std::copy_n(in.levels.begin() + first, count, group.levels);
    launch(group);
  }
}

// A lane's part of the work: one side of one point's slice. Blocks are numbered by table, then by slice, then
// by point.
template <int D, int Width>
struct Slice {
  static constexpr int kPacks = kSliceFloats / Width;

  float x[D];
  int side, first_pack;
  size_t table_start, point;
  bool active;

  __device__ explicit Slice(const LevelGroup& group) : side(threadIdx.x % 2) {
    const unsigned blocks = (unsigned(group.points) + kPointsPerBlock - 1) / kPointsPerBlock;
    const unsigned slices = (group.group_packs + kPacks - 1) / kPacks, pass = blockIdx.x / blocks,
                   table_index = pass / slices;
    const int in_table = (blockIdx.x - pass * blocks) * kPointsPerBlock + threadIdx.x / 2;
    active = in_table < group.points, first_pack = (pass - table_index * slices) * kPacks;
    table_start = table_index * group.table_stride;
    point = size_t(table_index) * group.points + min(in_table, group.points - 1);
    for (int d = 0; d < D; ++d) x[d] = __ldg(group.x + point * D + d);
  }

  static int blocks(const LevelGroup& group, int batch) {
    return batch * ceil_div(group.group_packs, kPacks) * ceil_div(group.points, kPointsPerBlock);
  }

  // The index of one of the slice's packs among all the features.
  __device__ size_t feature_index(const LevelGroup& group, int k) const {
    return point * group.total_packs + group.first_pack + first_pack + k;
  }

  // Calls visit(k, index in the table, weight) for each pack of the slice and each corner on this side.
  template <class Visit>
  __device__ void for_each_corner(const LevelGroup& group, Visit visit) const {
    int level_index = first_pack / group.packs, pack = first_pack - level_index * group.packs;
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (first_pack + k >= group.group_packs) return;
      const Level& level = group.levels[level_index];
      const Cell<D> cell(level, x);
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

// Features are used once, so they should not push the tables out of the cache.
template <int Width>
__device__ Pack<Width> load_streaming(const Pack<Width>* from) {
  return std::bit_cast<Pack<Width>>(__ldcs(reinterpret_cast<const CudaVector<Width>*>(from)));
}

template <int Width>
__device__ void store_streaming(Pack<Width>* to, const Pack<Width>& value) {
  __stcs(reinterpret_cast<CudaVector<Width>*>(to), std::bit_cast<CudaVector<Width>>(value));
}

template <int D, int Width>
__global__ void __launch_bounds__(kBlockSize)
    encode_kernel(const __grid_constant__ LevelGroup group, Pack<Width>* features) {
  const Slice<D, Width> slice(group);
  const auto* table = reinterpret_cast<const CudaVector<Width>*>(group.tables + slice.table_start);
  Pack<Width> sums[slice.kPacks] = {};
  slice.for_each_corner(group, [&](int k, size_t index, float weight) {
    sums[k].add(std::bit_cast<Pack<Width>>(__ldg(table + index)), weight);
  });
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

template <int D, int Width, class Accumulator>
__global__ void __launch_bounds__(kBlockSize)
    backward_tables_kernel(const __grid_constant__ LevelGroup group, const Pack<Width>* grad,
                           Accumulator tables) {
  const Slice<D, Width> slice(group);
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
template <int D, int Width>
__global__ void __launch_bounds__(kBlockSize)
    backward_points_kernel(const __grid_constant__ LevelGroup group, int batch, const Pack<Width>* grad,
                           float* grad_x) {
  const size_t point = thread_index();
  if (point >= size_t(batch) * group.points) return;
  const auto* table =
      reinterpret_cast<const Pack<Width>*>(group.tables + point / group.points * group.table_stride);
  float x[D], sum[D];
  for (int d = 0; d < D; ++d)
    x[d] = group.x[point * D + d], sum[d] = group.first_pack ? grad_x[point * D + d] : 0.f;
  grad += point * group.total_packs + group.first_pack;
  for (int level = 0; level < group.level_count(); ++level) {
    add_point_gradient<D>(group.levels[level], x, table, group.packs, grad + level * group.packs, sum);
  }
  for (int d = 0; d < D; ++d) grad_x[point * D + d] = sum[d];
}

template <int D, int Width>
void run_forward(const Stream& stream, const Inputs& in, float* features) {
  for_each_level_group(in, Width, [&](const LevelGroup& group) {
    stream.launch_blocks(encode_kernel<D, Width>, Slice<D, Width>::blocks(group, in.batch), kBlockSize, group,
                         reinterpret_cast<Pack<Width>*>(features));
  });
}

template <int D, int Width>
void run_backward(const Device& device, const Inputs& in, const Gradients& grad, void* scratch) {
  const Stream stream(device);
  const auto* grad_features = reinterpret_cast<const Pack<Width>*>(grad.features);
  const auto launch = [&]<class Accumulator>(Accumulator tables) {
    for_each_level_group(in, Width, [&](const LevelGroup& group) {
      stream.launch_blocks(backward_tables_kernel<D, Width, Accumulator>,
                           Slice<D, Width>::blocks(group, in.batch), kBlockSize, group, grad_features,
                           tables);
    });
  };
  if (grad.tables) with_accumulators(device, scratch, launch, AccumulatorArray(grad.tables, in.table_values));
  if (!grad.x) return;
  for_each_level_group(in, Width, [&](const LevelGroup& group) {
    stream.launch(backward_points_kernel<D, Width>, int64_t(in.batch) * in.points, group, in.batch,
                  grad_features, grad.x);
  });
}

}  // namespace

template <>
void Kernels<Cuda>::forward(const Inputs& in, float* features) const {
  const Stream stream(device);
  with_dims_and_width(
      in, [&](auto d, auto width) { run_forward<d(), width()>(stream, in, features); }, in.tables, features);
}

template <>
void Kernels<Cuda>::backward(const Inputs& in, void* scratch, const Gradients& grad) const {
  with_dims_and_width(
      in, [&](auto d, auto width) { run_backward<d(), width()>(device, in, grad, scratch); }, in.tables,
      grad.features, grad.tables);
}

}  // namespace rk::hashgrid
