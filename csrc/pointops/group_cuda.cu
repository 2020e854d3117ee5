// Grouping on the GPU, which is all memory traffic. The grouped array is walked flat, 16 bytes to a thread
// where the rows allow, and streams past the cache so that the table of features stays in it.
#include <optional>

#include "core/accumulate.cuh"
#include "pointops/list_order.cuh"

namespace rk::pointops {

using namespace cuda;

namespace {

constexpr int kInFlight = 4;

// Division by multiplying. The estimate is at most one short.
class Divisor {
 public:
  struct Result {
    uint64_t quotient, remainder;
  };

  explicit Divisor(int64_t value) : value_(vmax<int64_t>(value, 1)), reciprocal_(~uint64_t(0) / value_) {}

  __device__ uint64_t value() const { return value_; }
  __device__ Result divide(uint64_t n) const {
    const uint64_t estimate = __umul64hi(n, reciprocal_), rest = n - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  uint64_t value_, reciprocal_;
};

// Which piece of the table goes with each piece of the grouped array. A piece is one float or four.
struct Pieces {
  struct Pair {
    int64_t grouped, table;  // negative if there is none
  };

  Grouping op;
  const int* order;  // of the lists, or null for their own
  int64_t count;
  Divisor in_row, in_list, in_table;  // pieces, entries and entries

  Pieces(const Grouping& op, const int* order, int floats)
      : op(op),
        order(order),
        count(op.entries() * op.channels / floats),
        in_row(op.channels / floats),
        in_list(op.k),
        in_table(op.lists * op.k) {}

  __device__ Pair pair(int k) const {
    const int64_t piece = (int64_t(blockIdx.x) * kInFlight + k) * kBlockSize + threadIdx.x;
    if (piece >= count) return {-1, -1};
    auto [entry, column] = in_row.divide(piece);
    if (order) {
      const auto [list, slot] = in_list.divide(entry);
      entry = __ldg(order + list) * op.k + slot;
    }
    const int row = __ldg(op.index + entry);
    const int64_t first_row = op.tables > 1 ? in_table.divide(entry).quotient * op.rows : 0;
    return {int64_t(entry * in_row.value() + column),
            op.names_a_row(row) ? int64_t((first_row + row) * in_row.value() + column) : -1};
  }
};

// The two directions, from the table to the grouped array and back.
struct Gather {
  template <class Piece>
  __device__ static Piece read(const Piece* table, Pieces::Pair at) {
    return at.table < 0 ? Piece{} : __ldg(table + at.table);
  }
  template <class Piece>
  __device__ static void write(float* grouped, Pieces::Pair at, Piece value) {
    if (at.grouped >= 0) __stcs(reinterpret_cast<Piece*>(grouped) + at.grouped, value);
  }
};

struct Scatter {
  template <class Piece>
  __device__ static Piece read(const Piece* grouped, Pieces::Pair at) {
    return at.grouped < 0 ? Piece{} : __ldcs(grouped + at.grouped);
  }
  template <class Sum, class Piece>
  __device__ static void write(Sum table, Pieces::Pair at, Piece value) {
    if (at.table >= 0) table.add(at.table * (sizeof value / sizeof(float)), value);
  }
};

template <class Direction, class Piece, class To>
__global__ void __launch_bounds__(kBlockSize) move_pieces(const Pieces pieces, const Piece* from, To to) {
  Pieces::Pair pairs[kInFlight];
  Piece values[kInFlight];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) pairs[k] = pieces.pair(k);
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) values[k] = Direction::read(from, pairs[k]);
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) Direction::write(to, pairs[k], values[k]);
}

__global__ void check_entries(const Grouping op, RangeCheck check) {
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t entry = (int64_t(blockIdx.x) * kInFlight + k) * kBlockSize + threadIdx.x;
    if (entry < op.entries()) check.add(op, __ldg(op.index + entry));
  }
  check.hand_in();
}

// `to` is the array at `address`, or a sum over it.
template <class Direction, class To>
void move_rows(const Stream& stream, const Grouping& op, const int* order, const float* from, To to,
               const float* address) {
  const auto launch = [&]<class Piece>(Piece piece) {
    const Pieces pieces(op, order, sizeof piece / sizeof(float));
    stream.launch_blocks(move_pieces<Direction, Piece, To>, ceil_div(pieces.count, kBlockSize * kInFlight),
                         kBlockSize, pieces, reinterpret_cast<const Piece*>(from), to);
  };
  const uintptr_t offsets =
      reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(address) | op.channels * sizeof(float);
  offsets % sizeof(float4) ? launch(float{}) : launch(float4{});
}

}  // namespace

template <>
size_t Kernels<Cuda>::grouping_bytes(const Grouping& op) const {
  return ListOrder::pays(device, op) ? arena_bytes<ListOrder>(op) : 0;
}

// The host waits for the check alone, and returns while the rows are still being copied.
template <>
bool Kernels<Cuda>::gather(const Grouping& op, int least, const float* features, float* grouped,
                           void* workspace, int* flag) const {
  const Stream stream(device);
  RangeCheck range = {least};
  cuda_check(cudaHostGetDevicePointer(&range.out_of_range, flag, 0));
  *flag = 0;
  Arena arena(workspace);
  const auto order = workspace ? std::optional(ListOrder(arena, op)) : std::nullopt;
  if (order) {
    order->survey(stream, range);
  } else {
    stream.launch_blocks(check_entries, ceil_div(op.entries(), kBlockSize * kInFlight), kBlockSize, op,
                         range);
  }
  const Event checked_data;
  checked_data.record(stream);
  move_rows<Gather>(stream, op, order ? order->sort(stream) : nullptr, features, grouped, grouped);
  checked_data.wait();
  return *flag == 0;
}

template <>
void Kernels<Cuda>::scatter(const Grouping& op, const float* grad_grouped, float* grad_features,
                            void* workspace, void* sums) const {
  const Stream stream(device);
  stream.clear(grad_features, op.table_values() * sizeof(float));
  Arena arena(workspace);
  const auto order = workspace ? std::optional(ListOrder(arena, op)) : std::nullopt;
  if (order) order->survey(stream, {});
  const int* sorted = order ? order->sort(stream) : nullptr;
  const auto add_to = [&](auto table) {
    move_rows<Scatter>(stream, op, sorted, grad_grouped, table, grad_features);
  };
  with_accumulators(device, sums, add_to, AccumulatorArray(grad_features, op.table_values()));
}

}  // namespace rk::pointops
