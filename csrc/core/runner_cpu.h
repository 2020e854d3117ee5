// The Runner of runner.h on the CPU.
#pragma once

#include <atomic>

#include "core/runner.h"
#include "core/threads.h"

namespace rk {

class CpuRunner {
 public:
  explicit CpuRunner(const Device& device, int cost = 1)
      : threads_(device.threads), grain_(ceil_div(kGrain, cost)) {}

  template <class Body>
  void for_each(int count, Body body) const {
    parallel_ranges(threads_, count, grain_, [&](int begin, int end) {
      const Body local = body;  // so that the compiler sees that no store changes it
      for (int i = begin; i < end; ++i) local(i);
    });
  }

  template <class Term>
  void sum(int count, int64_t* total, Term term) const {
    std::atomic<int64_t> all = 0;
    parallel_ranges(threads_, count, grain_, [&](int begin, int end) {
      int64_t part = 0;
      for (int i = begin; i < end; ++i) part += term(i);
      all += part;
    });
    *total = all;
  }

  template <int N, class Add>
  int partial_sums(int count, float* partials, Add add) const {
    const int grain = vmax(grain_, ceil_div(count, kMaxPartials));
    parallel_ranges(threads_, count, grain, [&](int begin, int end) {
      float sums[N] = {};
      for (int i = begin; i < end; ++i) add(i, sums);
      std::memcpy(partials + begin / grain * N, sums, sizeof sums);
    });
    return ceil_div(count, grain);
  }

 private:
  static constexpr int kGrain = 8192;
  int threads_, grain_;
};

}  // namespace rk
