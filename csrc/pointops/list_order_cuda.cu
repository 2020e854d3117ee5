#include "pointops/list_order.cuh"

namespace rk::pointops::cuda {
namespace {

constexpr int kLanesInList = 4, kListsInKeyThread = 4, kSortedBits = 2 * kRadixBits, kHops = 3;

// Each list's lowest row, counted through all tables.
__global__ void find_lowest(const Grouping op, int lists, RangeCheck check, uint32_t* lowest) {
  const int list = thread_index() / kLanesInList, k = list < lists ? op.k : 0;
  uint32_t row = op.rows - 1;
#pragma unroll 4
  for (int slot = threadIdx.x % kLanesInList; slot < k; slot += kLanesInList) {
    const int entry = __ldg(op.index + int64_t(list) * k + slot);
    check.add(op, entry);
    row = min(row, uint32_t(entry));
  }
  for (int stride = 1; stride < kLanesInList; stride *= 2)
    row = min(row, __shfl_xor_sync(kFullMask, row, stride));
  if (list < lists && threadIdx.x % kLanesInList == 0) lowest[list] = list / int(op.lists) * op.rows + row;
  check.hand_in();
}

// With a list for each row, those are most likely the rows' own neighbours. Going on to the lowest row's own
// lowest, and so on, then joins small groups of lists into larger ones.
__global__ void make_keys(const uint32_t* lowest, int lists, int hops, uint32_t* keys, RadixDigits digits,
                          LookbackState* lookback) {
  __shared__ DigitHistogram histogram;
  histogram.clear();
  const int first = blockIdx.x * kListsInKeyThread * kBlockSize + threadIdx.x;
  uint32_t rows[kListsInKeyThread];
#pragma unroll
  for (int k = 0; k < kListsInKeyThread; ++k) rows[k] = min(first + k * kBlockSize, lists - 1);
  for (int hop = 0; hop <= hops; ++hop) {
#pragma unroll
    for (uint32_t& row : rows) row = __ldg(lowest + row);
  }
#pragma unroll
  for (int k = 0; k < kListsInKeyThread; ++k) {
    if (first + k * kBlockSize < lists)
      keys[first + k * kBlockSize] = rows[k], histogram.add(digits, rows[k]);
  }
  histogram.flush(lookback);
}

}  // namespace

// The lists must be long enough to overlap, name each row several times, and move far more than a sort does.
bool ListOrder::pays(const Device& device, const Grouping& op) {
  constexpr int kShortestList = 4, kLongestList = 256, kMinChannels = 8;
  if (op.k < kShortestList || op.k > kLongestList || op.channels < kMinChannels ||
      op.lists * op.k <= 2 * int64_t(op.rows) || op.tables * op.lists > kMaxSortSize) {
    return false;
  }
  int cache;
  cuda_check(cudaDeviceGetAttribute(&cache, cudaDevAttrL2CacheSize, device.cuda_index));
  return size_t(op.rows) * op.channels * sizeof(float) > 2 * size_t(cache);
}

ListOrder::ListOrder(Arena& arena, const Grouping& op)
    : op_(op),
      lists_(op.tables * op.lists),
      lowest_(arena.allocate<uint32_t>(lists_)),
      sorted_(KeyIdArrays::allocate(arena, lists_)),
      sort_(arena, lists_, vmax(int(std::bit_width(unsigned(op.tables * op.rows))) - kSortedBits, 0),
            kSortedBits, sorted_) {}

void ListOrder::survey(const Stream& stream, const RangeCheck& check) const {
  stream.launch(find_lowest, int64_t(lists_) * kLanesInList, op_, lists_, check, lowest_);
}

const int* ListOrder::sort(const Stream& stream) const {
  sort_.clear(stream);
  stream.launch(make_keys, ceil_div(lists_, kListsInKeyThread), lowest_, lists_,
                op_.lists == op_.rows ? kHops : 0, sort_.input().keys, sort_.digits, sort_.lookback);
  sort_.run(stream, true);
  return sorted_.ids;
}

}  // namespace rk::pointops::cuda
