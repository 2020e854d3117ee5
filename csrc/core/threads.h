// The CPU's parallel for. Its body is compiled once for each instruction set, and one is picked at run time.
#pragma once

#include <cstdlib>

#include "core/common.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace rk {

#ifdef __x86_64__

// Two variables turn instruction sets off, so that the code for the others can be tested on any machine.
inline bool is_set(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting && setting[0] == '1';
}

inline bool uses_avx2() {
  static const bool chosen =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !is_set("RENDERKIT_PORTABLE");
  return chosen;
}

// Whether to call the functions of the *_avx512.cpp files.
inline bool uses_avx512() {
  static const bool chosen = uses_avx2() && __builtin_cpu_supports("avx512dq") &&
                             __builtin_cpu_supports("avx512vl") && !is_set("RENDERKIT_NO_AVX512");
  return chosen;
}

// `flatten` inlines all that the body calls, which is what carries the instruction set into it.
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(const Body& body, int task) {
  body(task);
}

// Sets flush-to-zero while it lives. Adam's moments decay into subnormal numbers, which cost some processors
// a hundred cycles each.
class FlushSubnormals {
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | kFlushInputsAndResults); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  unsigned saved_;
};

#else

inline bool uses_avx2() { return false; }
inline bool uses_avx512() { return false; }

#endif

template <class Body>
__attribute__((flatten, noinline)) void run_portable(const Body& body, int task) {
  body(task);
}

// Calls body(task) for each task in [0, tasks), handing them out in order as threads come free.
template <class Body>
void parallel_for(int threads, int tasks, const Body& body) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (tasks > 1)
  for (int task = 0; task < tasks; ++task) {
#ifdef __x86_64__
    const FlushSubnormals flush;
    if (uses_avx2()) {
      run_avx2(body, task);
      continue;
    }
#endif
    run_portable(body, task);
  }
}

// Calls body(begin, end) over [0, count) in pieces of `grain`, which do not depend on the thread count.
template <class Body>
void parallel_ranges(int threads, int count, int grain, const Body& body) {
  parallel_for(threads, ceil_div(count, grain), [&](int task) {
    const int begin = task * grain;
    body(begin, begin + vmin(grain, count - begin));
  });
}

}  // namespace rk
