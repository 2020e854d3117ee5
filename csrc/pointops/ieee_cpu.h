// Strict IEEE 754 rounding on the CPU, which math.h relies on. Include this first: the setting holds for what
// follows it.
#pragma once

#ifdef __clang__
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include "core/threads.h"

namespace rk::pointops {

// Turns off flush-to-zero. Call it first in a task of parallel_for, which turns it on and restores the mode
// afterwards.
inline void enable_subnormals() {
#ifdef __x86_64__
  _mm_setcsr(_MM_MASK_MASK);
#endif
}

}  // namespace rk::pointops
