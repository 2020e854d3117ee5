// Grouping (PointNet++) on the GPU: a gather of feature rows by neighbour index, and its scatter-add
// backward. It is all memory traffic. The grouped array is traversed flat, 16 bytes to a thread where the
// rows allow, and streams past the cache so that the table of features stays in it.
#include <optional>

#include "core/accumulate.cuh"
#include "pointops/list_order.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kLoadsInFlight = 4;

// Division by a fixed divisor, as a multiplication. The estimate is at most one short.
class FastDivisor {
 public:
  struct Result {
    uint64_t quotient, remainder;
  };

  explicit FastDivisor(int64_t value) : value_(vmax<int64_t>(value, 1)), reciprocal_(~uint64_t(0) / value_) {}

  __device__ uint64_t value() const { return value_; }
  __device__ Result divide(uint64_t n) const {
    const uint64_t estimate = __umul64hi(n, reciprocal_), rest = n - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  uint64_t value_, reciprocal_;
};

// The map from each pack of the grouped array to its pack of the table. A pack is one float or four.
struct PackMap {
  struct Offsets {
    int64_t grouped, table;  // negative if there is none
  };

  Grouping op;
  const int* order;  // of the lists, or null for their own
  int64_t count;
  FastDivisor packs_per_row, entries_per_list, entries_per_table;

  PackMap(const Grouping& op, const int* order, int floats)
      : op(op),
        order(order),
        count(op.entries() * op.channels / floats),
        packs_per_row(op.channels / floats),
        entries_per_list(op.k),
        entries_per_table(op.lists * op.k) {}

  __device__ Offsets offsets(int k) const {
    const int64_t pack = (int64_t(blockIdx.x) * kLoadsInFlight + k) * kBlockSize + threadIdx.x;
    if (pack >= count) return {-1, -1};
    auto [entry, column] = packs_per_row.divide(pack);
    if (order) {
      const auto [list, slot] = entries_per_list.divide(entry);
      entry = __ldg(order + list) * op.k + slot;
    }
    const int row = __ldg(op.index + entry);
    const int64_t first_row = op.tables > 1 ? entries_per_table.divide(entry).quotient * op.rows : 0;
    return {int64_t(entry * packs_per_row.value() + column),
            op.is_valid_row(row) ? int64_t((first_row + row) * packs_per_row.value() + column) : -1};
  }
};

// The two directions, from the table to the grouped array and back.
struct Gather {
  template <class Pack>
  __device__ static Pack read(const Pack* table, PackMap::Offsets at) {
    return at.table < 0 ? Pack{} : __ldg(table + at.table);
  }
  template <class Pack>
  __device__ static void write(float* grouped, PackMap::Offsets at, Pack value) {
    if (at.grouped >= 0) __stcs(reinterpret_cast<Pack*>(grouped) + at.grouped, value);
  }
};

struct Scatter {
  template <class Pack>
  __device__ static Pack read(const Pack* grouped, PackMap::Offsets at) {
    return at.grouped < 0 ? Pack{} : __ldcs(grouped + at.grouped);
  }
  template <class Accumulator, class Pack>
  __device__ static void write(Accumulator table, PackMap::Offsets at, Pack value) {
    if (at.table >= 0) table.add(at.table * (sizeof value / sizeof(float)), value);
  }
};

template <class Direction, class Pack, class To>
__global__ void __launch_bounds__(kBlockSize) copy_packs_kernel(const PackMap map, const Pack* from, To to) {
  PackMap::Offsets offsets[kLoadsInFlight];
  Pack values[kLoadsInFlight];
#pragma unroll
  for (int k = 0; k < kLoadsInFlight; ++k) offsets[k] = map.offsets(k);
#pragma unroll
  for (int k = 0; k < kLoadsInFlight; ++k) values[k] = Direction::read(from, offsets[k]);
#pragma unroll
  for (int k = 0; k < kLoadsInFlight; ++k) Direction::write(to, offsets[k], values[k]);
}

__global__ void check_range_kernel(const Grouping op, RangeCheck check) {
#pragma unroll
  for (int k = 0; k < kLoadsInFlight; ++k) {
    const int64_t entry = (int64_t(blockIdx.x) * kLoadsInFlight + k) * kBlockSize + threadIdx.x;
    if (entry < op.entries()) check.add(op, __ldg(op.index + entry));
  }
  check.flush();
}

// Launches a gather or a scatter. `to` is the array at `address`, or an accumulator over it.
template <class Direction, class To>
void copy_rows(const Stream& stream, const Grouping& op, const int* order, const float* from, To to,
               const float* address) {
  const auto launch = [&]<class Pack>(Pack pack) {
    const PackMap map(op, order, sizeof pack / sizeof(float));
    stream.launch_blocks(copy_packs_kernel<Direction, Pack, To>,
                         ceil_div(map.count, kBlockSize * kLoadsInFlight), kBlockSize, map,
                         reinterpret_cast<const Pack*>(from), to);
  };
  const uintptr_t alignment =
      reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(address) | op.channels * sizeof(float);
  alignment % sizeof(float4) ? launch(float{}) : launch(float4{});
}

}  // namespace

template <>
size_t Kernels<Cuda>::grouping_bytes(const Grouping& op) const {
  return ListOrder::is_worthwhile(device, op) ? arena_bytes<ListOrder>(op) : 0;
}

// The host waits for the check alone, and returns while the rows are still being copied.
template <>
bool Kernels<Cuda>::gather(const Grouping& op, int min_index, const float* features, float* grouped,
                           void* workspace, int* flag) const {
  const Stream stream(device);
  RangeCheck range = {min_index};
  cuda_check(cudaHostGetDevicePointer(&range.out_of_range, flag, 0));
  *flag = 0;
  Arena arena(workspace);
  const auto order = workspace ? std::optional(ListOrder(arena, op)) : std::nullopt;
  if (order) {
    order->find_min_rows(stream, range);
  } else {
    stream.launch_blocks(check_range_kernel, ceil_div(op.entries(), kBlockSize * kLoadsInFlight), kBlockSize,
                         op, range);
  }
  const Event range_checked;
  range_checked.record(stream);
  copy_rows<Gather>(stream, op, order ? order->sort(stream) : nullptr, features, grouped, grouped);
  range_checked.wait();
  return *flag == 0;
}

template <>
void Kernels<Cuda>::scatter(const Grouping& op, const float* grad_grouped, float* grad_features,
                            void* workspace, void* accumulators) const {
  const Stream stream(device);
  stream.clear(grad_features, op.table_values() * sizeof(float));
  Arena arena(workspace);
  const auto order = workspace ? std::optional(ListOrder(arena, op)) : std::nullopt;
  if (order) order->find_min_rows(stream, {});
  const int* sorted = order ? order->sort(stream) : nullptr;
  const auto launch = [&](auto table) {
    copy_rows<Scatter>(stream, op, sorted, grad_grouped, table, grad_features);
  };
  with_accumulators(device, accumulators, launch, AccumulatorArray(grad_features, op.table_values()));
}

}  // namespace rk::pointops
