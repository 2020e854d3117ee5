// The ordering of neighbour lists for grouping (list_order.cuh): when it pays, and its sort keys.
#include "pointops/list_order.cuh"

namespace rk::pointops::cuda {
namespace {

constexpr int kLanesPerList = 4, kListsPerKeyThread = 4, kSortedBits = 2 * kRadixBits, kHops = 3;

// Finds each list's lowest row, indexed across all tables.
__global__ void min_rows_kernel(const Grouping op, int lists, RangeCheck check, uint32_t* min_rows) {
  const int list = thread_index() / kLanesPerList, k = list < lists ? op.k : 0;
  uint32_t row = op.rows - 1;
#pragma unroll 4
  for (int slot = threadIdx.x % kLanesPerList; slot < k; slot += kLanesPerList) {
    const int entry = __ldg(op.index + int64_t(list) * k + slot);
    check.add(op, entry);
    row = min(row, uint32_t(entry));
  }
  for (int stride = 1; stride < kLanesPerList; stride *= 2)
    row = min(row, __shfl_xor_sync(kFullMask, row, stride));
  if (list < lists && threadIdx.x % kLanesPerList == 0) min_rows[list] = list / int(op.lists) * op.rows + row;
  check.flush();
}

// Writes the sort keys. With a list for each row, those are most likely the rows' own neighbours. Pointer
// jumping to the lowest row's own lowest, `hops` times, then joins small groups of lists into larger ones.
__global__ void sort_keys_kernel(const uint32_t* min_rows, int lists, int hops, uint32_t* keys,
                                 RadixDigits digits, LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  const int first = blockIdx.x * kListsPerKeyThread * kBlockSize + threadIdx.x;
  uint32_t rows[kListsPerKeyThread];
#pragma unroll
  for (int k = 0; k < kListsPerKeyThread; ++k) rows[k] = min(first + k * kBlockSize, lists - 1);
  for (int hop = 0; hop <= hops; ++hop) {
#pragma unroll
    for (uint32_t& row : rows) row = __ldg(min_rows + row);
  }
#pragma unroll
  for (int k = 0; k < kListsPerKeyThread; ++k) {
    if (first + k * kBlockSize < lists)
      keys[first + k * kBlockSize] = rows[k], histogram.add(digits, rows[k]);
  }
  histogram.flush(lookback);
}

}  // namespace

// The lists must be long enough to overlap, index each row several times, and move far more than a sort does.
bool ListOrder::is_worthwhile(const Device& device, const Grouping& op) {
  constexpr int kMinListSize = 4, kMaxListSize = 256, kMinChannels = 8;
  if (op.k < kMinListSize || op.k > kMaxListSize || op.channels < kMinChannels ||
      op.lists * op.k <= 2 * int64_t(op.rows) || op.tables * op.lists > kMaxSortSize) {
    return false;
  }
  int l2_bytes;
  cuda_check(cudaDeviceGetAttribute(&l2_bytes, cudaDevAttrL2CacheSize, device.cuda_index));
  return size_t(op.rows) * op.channels * sizeof(float) > 2 * size_t(l2_bytes);
}

ListOrder::ListOrder(Arena& arena, const Grouping& op)
    : op_(op),
      lists_(op.tables * op.lists),
      min_rows_(arena.allocate<uint32_t>(lists_)),
      sorted_(KeyIdArrays::allocate(arena, lists_)),
      sort_(arena, lists_, vmax(int(std::bit_width(unsigned(op.tables * op.rows))) - kSortedBits, 0),
            kSortedBits, sorted_) {}

void ListOrder::find_min_rows(const Stream& stream, const RangeCheck& check) const {
  stream.launch(min_rows_kernel, int64_t(lists_) * kLanesPerList, op_, lists_, check, min_rows_);
}

const int* ListOrder::sort(const Stream& stream) const {
  sort_.clear(stream);
  stream.launch(sort_keys_kernel, ceil_div(lists_, kListsPerKeyThread), min_rows_, lists_,
                op_.lists == op_.rows ? kHops : 0, sort_.input().keys, sort_.digits, sort_.lookback);
  sort_.run(stream, true);
  return sorted_.ids;
}

}  // namespace rk::pointops::cuda
