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
  for (int64_t i = thread_index(); i < count; i += gridDim.x * kBlock) part += term(int(i));
  part = warp_total(part);
  if (lane_index() == 0) atomicAdd(reinterpret_cast<unsigned long long*>(total), part);
}

class CudaRunner {
 public:
  explicit CudaRunner(const Device& device) : stream_(device) {}

  template <class Body>
  void each(int count, Body body) const {
    stream_.launch(run_each<Body>, count, count, body);
  }

  template <class Term>
  void sum(int count, int64_t* total, Term term) const {
    constexpr int kMostThreads = 1 << 17;
    stream_.clear(total, sizeof *total);
    stream_.launch(run_sum<Term>, lesser(count, kMostThreads), count, total, term);
  }

 private:
  Stream stream_;
};

}  // namespace rk
