// The rounding that math.h counts on, on the CPU. Include this first: the setting holds for what follows it.
#pragma once

#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include "core/threads.h"

namespace rk::pointops {

// For the start of a task of parallel_for, which flushes subnormal numbers and restores the mode afterwards.
inline void keep_subnormals() {
#ifdef __x86_64__
  _mm_setcsr(_MM_MASK_MASK);
#endif
}

}  // namespace rk::pointops
