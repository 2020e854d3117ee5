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

class CudaRunner {
 public:
  explicit CudaRunner(const Device& device) : stream_(device) {}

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

 private:
  Stream stream_;
};

}  // namespace rk
