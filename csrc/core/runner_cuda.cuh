// The Runner of runner.h on CUDA.
#pragma once

#include "core/launch.cuh"
#include "core/runner.h"

namespace rk {

template <class Body>
__global__ void run_each(int count, Body body) {
  if (thread_index() < count) body(int(thread_index()));
}

template <class Term>
__global__ void run_sum(int count, int64_t* total, Term term) {
  unsigned long long part = 0;
  for (int64_t i = thread_index(); i < count; i += gridDim.x * kBlockSize) part += term(int(i));
  part = warp_sum(part);
  if (lane_id() == 0) atomicAdd(reinterpret_cast<unsigned long long*>(total), part);
}

template <int N, class Add>
__global__ void __launch_bounds__(kMaxBlockSize) run_partial_sums(int count, float* partials, Add add) {
  __shared__ float warp_sums[N][kWarpSize];
  float sums[N] = {};
#pragma unroll 4
  for (int64_t i = blockIdx.x * kMaxBlockSize + threadIdx.x; i < count; i += gridDim.x * kMaxBlockSize)
    add(int(i), sums);
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const float total = warp_sum(sums[k]);
    if (lane_id() == 0) warp_sums[k][warp] = total;
  }
  __syncthreads();
  if (warp >= N) return;
  const float total = warp_sum(warp_sums[warp][lane_id()]);
  if (lane_id() == 0) partials[blockIdx.x * N + warp] = total;
}

class CudaRunner {
 public:
  explicit CudaRunner(const Device& device, int /*cost*/ = 1) : stream_(device) {}

  template <class Body>
  void for_each(int count, Body body) const {
    stream_.launch(run_each<Body>, count, count, body);
  }

  template <class Term>
  void sum(int count, int64_t* total, Term term) const {
    constexpr int kMaxThreads = 1 << 17;
    stream_.clear(total, sizeof *total);
    stream_.launch(run_sum<Term>, vmin(count, kMaxThreads), count, total, term);
  }

  template <int N, class Add>
  int partial_sums(int count, float* partials, Add add) const {
    const int blocks = vmin(ceil_div(count, 4 * kMaxBlockSize), kMaxPartials);
    stream_.launch_blocks(run_partial_sums<N, Add>, blocks, kMaxBlockSize, count, partials, add);
    return blocks;
  }

 private:
  Stream stream_;
};

}  // namespace rk
