// Grouping on the GPU, which is all memory traffic. The grouped array is walked flat, 16 bytes to a thread
// where the rows allow, and streams past the cache so that the table of features stays in it.
#include "core/radix_sort.cuh"
#include "pointops/op.h"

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

__global__ void check_entries(const Grouping op, int least, int* out_of_range) {
  bool wrong = false;
#pragma unroll
  for (int k = 0; k < kInFlight; ++k) {
    const int64_t entry = (int64_t(blockIdx.x) * kInFlight + k) * kBlock + threadIdx.x;
    if (entry < op.entries()) wrong |= op.index[entry] < least | op.index[entry] >= op.rows;
  }
  if (__syncthreads_or(wrong) && threadIdx.x == 0) *out_of_range = 1;
}

__global__ void key_lists(const Grouping op, uint32_t* keys, Digits digits, SortLedger* ledger) {
  __shared__ DigitCounter counter;
  counter.clear();
  if (const int64_t list = thread_index(); list < op.tables * op.lists) {
    uint32_t lowest = op.rows - 1;
#pragma unroll 8
    for (int slot = 0; slot < op.k; ++slot)
      lowest = min(lowest, uint32_t(__ldg(op.index + list * op.k + slot)));
    keys[list] = int(list) / int(op.lists) * op.rows + lowest;
    counter.add(digits, keys[list]);
  }
  counter.hand_in(ledger);
}

// A table that is far larger than the cache would be read from memory again for almost every entry. But lists
// of neighbours that share their lowest row share many others too, as in MinHash. So the lists are taken in
// the order of that row, which keeps whatever order they had in space.
class ListOrder {
 public:
  static bool pays(const Device& device, const Grouping& op) {
    constexpr int kShortestList = 4, kLongestList = 256, kLeastRow = 8;
    int cache;
    check(cudaDeviceGetAttribute(&cache, cudaDevAttrL2CacheSize, device.cuda_index));
    return op.k >= kShortestList && op.k <= kLongestList && op.channels >= kLeastRow &&
           op.lists * op.k > 2 * int64_t(op.rows) && op.tables * op.lists <= kMostSorted &&
           int64_t(op.rows) * op.channels * int(sizeof(float)) > 2 * int64_t(cache);
  }

  ListOrder(Arena& arena, const Grouping& op)
      : op_(op),
        sorted_(KeyedItems::take(arena, op.tables * op.lists)),
        sort_(arena, op.tables * op.lists,
              greater<int>(std::bit_width(unsigned(op.tables * op.rows)) - kSortedBits, 0), kSortedBits,
              sorted_) {}

  const int* run(const Stream& stream) const {
    sort_.clear(stream);
    stream.launch(key_lists, op_.tables * op_.lists, op_, sort_.input().keys, sort_.digits, sort_.ledger);
    sort_.run(stream, true);
    return sorted_.items;
  }

 private:
  static constexpr int kSortedBits = 2 * kDigitBits;
  Grouping op_;
  KeyedItems sorted_;
  CudaSort sort_;
};

// Launches kernel_for(Piece{}) over the pieces.
template <class KernelFor>
void move_pieces(const Stream& stream, const Grouping& op, void* workspace, const float* from, float* to,
                 KernelFor kernel_for) {
  Arena arena(workspace);
  const int* order = workspace ? ListOrder(arena, op).run(stream) : nullptr;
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
  int* mapped_flag;
  check(cudaHostGetDevicePointer(&mapped_flag, flag, 0));
  *flag = 0;
  stream.launch_blocks(check_entries, ceil_div(op.entries(), kBlock * kInFlight), kBlock, op, least,
                       mapped_flag);
  const Event checked(stream);
  move_pieces(stream, op, workspace, features, grouped,
              []<class Piece>(Piece) { return &gather_pieces<Piece>; });
  checked.wait();
  return *flag == 0;
}

void scatter(const Device& device, const Grouping& op, const float* grad_grouped, float* grad_features,
             void* workspace) {
  const Stream stream(device);
  stream.clear(grad_features, op.table_values() * sizeof(float));
  move_pieces(stream, op, workspace, grad_grouped, grad_features,
              []<class Piece>(Piece) { return &scatter_pieces<Piece>; });
}

}  // namespace rk::pointops::cuda
