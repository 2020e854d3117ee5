#include "core/buckets.h"

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <tuple>

#include "core/launch.cuh"

namespace rk {
namespace {

cudaError_t radix_sort(void* scratch, size_t& bytes, const int* keys, int* sorted_keys, const int* identity,
                       int* order, int count, int buckets, cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, reinterpret_cast<const unsigned*>(keys),
                                         reinterpret_cast<unsigned*>(sorted_keys), identity, order, count, 0,
                                         int(std::bit_width(unsigned(buckets))), stream);
}

// CUB asks the driver several things to answer this, and callers mostly repeat their last question.
size_t scratch_bytes(int count, int buckets) {
  thread_local std::tuple<int, int, int> last_asked = {-1, 0, 0};
  thread_local size_t bytes = 0;
  int device = 0;
  check(cudaGetDevice(&device));
  if (const std::tuple asked = {device, count, buckets}; asked != last_asked) {
    check(radix_sort(nullptr, bytes, nullptr, nullptr, nullptr, nullptr, count, buckets, nullptr));
    last_asked = asked;
  }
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
      identity(arena.take<int>(most_items)),
      buckets_(buckets),
      sorted_keys_(arena.take<int>(most_items)),
      scratch_bytes_(scratch_bytes(most_items, buckets)),
      scratch_(arena.take<char>(scratch_bytes_)) {}

void CudaBuckets::sort(const Stream& stream, const int* keys, int count, int* order) const {
  size_t bytes = scratch_bytes_;
  check(radix_sort(scratch_, bytes, keys, sorted_keys_, identity, order, count, buckets_, stream.handle()));
  stream.launch(find_starts, int64_t(buckets_) + 1, sorted_keys_, count, buckets_, starts);
}

}  // namespace rk
