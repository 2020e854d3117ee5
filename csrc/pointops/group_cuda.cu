// Grouping on the GPU, which is all memory traffic. The grouped array is walked flat, 16 bytes to a thread
// where the rows allow, and streams past the cache so that the table of features stays in it.
#include <optional>

#include "pointops/list_order.cuh"

namespace rk::pointops::cuda {
namespace {

constexpr int kInFlight = 4;

// Division by multiplying. The estimate is at most one short.
class Divisor {
 public:
  struct Result {
    uint64_t quotient, remainder;
  };

  explicit Divisor(int64_t value) : value_(greater<int64_t>(value, 1)), reciprocal_(~uint64_t(0) / value_) {}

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
    const int64_t piece = (int64_t(blockIdx.x) * kInFlight + k) * kBlock + threadIdx.x;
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

template <class Piece>
__global__ void __launch_bounds__(kBlock)
    gather_pieces(const Pieces pieces, const Piece* table, Piece* grouped) {
  Pieces::Pair pairs[kInFlight];
  Piece values[kInFlight];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) pairs[k] = pieces.pair(k);
#pragma unroll
  for (int k = 0; k < kInFlight; ++k)
    values[k] = pairs[k].table < 0 ? Piece{} : __ldg(table + pairs[k].table);
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (pairs[k].grouped >= 0) __stcs(grouped + pairs[k].grouped, values[k]);
  }
}

__device__ void add_piece(float* to, float value) { atomicAdd(to, value); }
__device__ void add_piece(float4* to, float4 value) { add_atomically(to, value); }

template <class Piece>
__global__ void __launch_bounds__(kBlock)
    scatter_pieces(const Pieces pieces, const Piece* grouped, Piece* table) {
  Pieces::Pair pairs[kInFlight];
  Piece values[kInFlight];
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) pairs[k] = pieces.pair(k);
#pragma unroll
  for (int k = 0; k < kInFlight; ++k)
    values[k] = pairs[k].grouped < 0 ? Piece{} : __ldcs(grouped + pairs[k].grouped);
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    if (pairs[k].table >= 0) add_piece(table + pairs[k].table, values[k]);
  }
}

__global__ void check_entries(const Grouping op, RangeCheck check) {
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t entry = (int64_t(blockIdx.x) * kInFlight + k) * kBlock + threadIdx.x;
    if (entry < op.entries()) check.add(op, __ldg(op.index + entry));
  }
  check.hand_in();
}

// Launches kernel_for(Piece{}) over the pieces.
template <class KernelFor>
void move_pieces(const Stream& stream, const Grouping& op, const int* order, const float* from, float* to,
                 KernelFor kernel_for) {
  const auto launch = [&]<class Piece>(Piece piece) {
    const Pieces pieces(op, order, sizeof piece / sizeof(float));
    stream.launch_blocks(kernel_for(piece), ceil_div(pieces.count, kBlock * kInFlight), kBlock, pieces,
                         reinterpret_cast<const Piece*>(from), reinterpret_cast<Piece*>(to));
  };
  const uintptr_t offsets =
      reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | op.channels * sizeof(float);
  offsets % sizeof(float4) ? launch(float{}) : launch(float4{});
}

class Event {
 public:
  explicit Event(const Stream& stream) {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    check(cudaEventRecord(event_, stream.handle()));
  }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void wait() const { check(cudaEventSynchronize(event_)); }

 private:
  cudaEvent_t event_;
};

}  // namespace

size_t grouping_bytes(const Device& device, const Grouping& op) {
  Arena arena;
  if (ListOrder::pays(device, op)) ListOrder{arena, op};
  return arena.used();
}

// The host waits for the check alone, and returns while the rows are still being copied.
bool gather(const Device& device, const Grouping& op, int least, const float* features, float* grouped,
            void* workspace, int* flag) {
  const Stream stream(device);
  RangeCheck range = {least};
  check(cudaHostGetDevicePointer(&range.out_of_range, flag, 0));
  *flag = 0;
  Arena arena(workspace);
  const auto order = workspace ? std::optional(ListOrder(arena, op)) : std::nullopt;
  if (order) {
    order->survey(stream, range);
  } else {
    stream.launch_blocks(check_entries, ceil_div(op.entries(), kBlock * kInFlight), kBlock, op, range);
  }
  const Event checked(stream);
  move_pieces(stream, op, order ? order->sort(stream) : nullptr, features, grouped,
              []<class Piece>(Piece) { return &gather_pieces<Piece>; });
  checked.wait();
  return *flag == 0;
}

void scatter(const Device& device, const Grouping& op, const float* grad_grouped, float* grad_features,
             void* workspace) {
  const Stream stream(device);
  stream.clear(grad_features, op.table_values() * sizeof(float));
  Arena arena(workspace);
  const auto order = workspace ? std::optional(ListOrder(arena, op)) : std::nullopt;
  if (order) order->survey(stream, {});
  move_pieces(stream, op, order ? order->sort(stream) : nullptr, grad_grouped, grad_features,
              []<class Piece>(Piece) { return &scatter_pieces<Piece>; });
}

}  // namespace rk::pointops::cuda
