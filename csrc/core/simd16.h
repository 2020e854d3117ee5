// Sixteen-lane SIMD, for the files named *_avx512.cpp, which alone are compiled for AVX-512. Include it
// first. Such a file must `flatten` its functions, or the linker might pick its copy of a shared one.
#pragma once

#include <immintrin.h>

#include "core/simd.h"

namespace rk {

using VFloat16 = float __attribute__((vector_size(16 * sizeof(float))));

// As for VFloat, with instructions that round, and that scale by a power of two.
RK_HD VFloat16 vexp2(VFloat16 x) {
  const VFloat16 fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, exp2_polynomial(fraction), x - fraction);
}

RK_HD bool all_lanes(decltype(VFloat16{} > 0.f) mask) {
  return _mm512_movepi32_mask(__m512i(mask)) == 0xffff;
}

// The sum of the two halves.
RK_HD VFloat fold_to_8(VFloat16 v) {
  return __builtin_shufflevector(v, v, 0, 1, 2, 3, 4, 5, 6, 7) +
         __builtin_shufflevector(v, v, 8, 9, 10, 11, 12, 13, 14, 15);
}

}  // namespace rk
