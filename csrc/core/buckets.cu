#include "core/buckets.h"

#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "core/launch.cuh"

namespace rk {
namespace {

// A device-wide radix sort is some nine launches, which take the host longer than few items take the GPU.
// Up to kMostRuns runs are sorted in two: a block sorts each run, then every item finds its rank among them
// all.
constexpr int kRunThreads = 512, kPerThread = 8, kRun = kRunThreads * kPerThread, kMostRuns = 24;

struct Runs {
  int *keys, *items;
  int count;
};

bool is_few(int items) { return items <= kMostRuns * kRun; }
int key_bits(int buckets) { return int(std::bit_width(unsigned(buckets))); }

// The last run is padded with the key `buckets`, which follows every real one.
__global__ void __launch_bounds__(kRunThreads)
    sort_runs(const int* keys, int count, int buckets, int bits, Runs runs) {
  using Sort = cub::BlockRadixSort<unsigned, kRunThreads, kPerThread, int>;
  __shared__ Sort::TempStorage storage;
  unsigned my_keys[kPerThread];
  int my_items[kPerThread];
  for (int k = 0; k < kPerThread; ++k) {
    my_items[k] = blockIdx.x * kRun + threadIdx.x * kPerThread + k;
    my_keys[k] = my_items[k] < count ? keys[my_items[k]] : buckets;
  }
  Sort(storage).SortBlockedToStriped(my_keys, my_items, 0, bits);
  for (int k = 0; k < kPerThread; ++k) {
    const int place = blockIdx.x * kRun + k * kRunThreads + threadIdx.x;
    runs.keys[place] = int(my_keys[k]), runs.items[place] = my_items[k];
  }
}

// How many of a run's keys are under `bound`. It has no branches, so searches of several runs overlap.
__device__ int count_below(const int* run, int bound) {
  int below = 0;
#pragma unroll
  for (int stride = kRun / 2; stride > 0; stride /= 2)
    below += __ldg(run + below + stride - 1) < bound ? stride : 0;
  return below + (__ldg(run + below) < bound);
}

// A thread for each item, which follows the equal keys of earlier runs, and then one for each bucket's start.
__global__ void merge_runs(Runs runs, int count, int buckets, int* order, int* starts) {
  const int64_t bucket = thread_index() - count;
  if (bucket > buckets) return;
  const bool is_item = bucket < 0;
  const int place = is_item ? int(thread_index()) : 0, own_run = is_item ? place / kRun : -1;
  const int key = is_item ? runs.keys[place] : int(bucket);
  int rank = 0;
#pragma unroll 6
  for (int run = 0; run < runs.count; ++run) {
    const int below = count_below(runs.keys + run * kRun, key + (run < own_run));
    rank += run == own_run ? place % kRun : below;
  }
  if (is_item) {
    order[rank] = runs.items[place];
  } else {
    starts[bucket] = rank;
  }
}

__global__ void count_up(int count, int* items) {
  if (thread_index() < count) items[thread_index()] = int(thread_index());
}

cudaError_t radix_sort(void* scratch, size_t& bytes, const int* keys, int* sorted_keys, const int* items,
                       int* order, int count, int buckets, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, reinterpret_cast<const unsigned*>(keys),
                                         reinterpret_cast<unsigned*>(sorted_keys), items, order, count, 0,
                                         key_bits(buckets), stream);
}

size_t scratch_bytes(int count, int buckets) {
  size_t bytes = 0;
  if (!is_few(count))
    check(radix_sort(nullptr, bytes, nullptr, nullptr, nullptr, nullptr, count, buckets, nullptr));
  return bytes;
}

// A thread for each bucket bisects the sorted keys, so long runs of empty buckets cost nothing extra.
__global__ void find_starts(const int* sorted_keys, int count, int buckets, int* starts) {
  const int64_t bucket = thread_index();
  if (bucket <= buckets) starts[bucket] = first_above(sorted_keys, count, int(bucket) - 1);
}

}  // namespace

CudaBuckets::CudaBuckets(Arena& arena, int buckets, int most_items)
    : starts(arena.take<int>(size_t(buckets) + 1)),
      buckets_(buckets),
      keys_(arena.take<int>(size_t(most_items) + kRun)),
      items_(arena.take<int>(size_t(most_items) + kRun)),
      scratch_bytes_(scratch_bytes(most_items, buckets)),
      scratch_(arena.take<char>(scratch_bytes_)) {}

void CudaBuckets::sort(const Stream& stream, const int* keys, int count, int* order) const {
  if (is_few(count)) {
    const Runs runs = {keys_, items_, ceil_div(count, kRun)};
    stream.launch_blocks(sort_runs, runs.count, kRunThreads, keys, count, buckets_, key_bits(buckets_), runs);
    stream.launch(merge_runs, int64_t(count) + buckets_ + 1, runs, count, buckets_, order, starts);
    return;
  }
  size_t bytes = scratch_bytes_;
  stream.launch(count_up, count, count, items_);
  check(radix_sort(scratch_, bytes, keys, keys_, items_, order, count, buckets_, stream.handle()));
  stream.launch(find_starts, int64_t(buckets_) + 1, keys_, count, buckets_, starts);
}

}  // namespace rk
