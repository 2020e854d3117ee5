// Arrays that many threads add to, in whatever order they come. A kernel takes either kind of sum below.
//
// Float additions round, so their order shows in the last bits. For a call that must repeat, the kernel runs
// twice instead. The first run finds the largest term of each element, and the second adds the terms as
// integers, in a unit that is fixed by that term. A maximum and a sum of integers are the same in any order.
// Each element has its own unit, so the faintest gradient is as exact as the strongest.
#pragma once

#include <array>
#include <bit>
#include <tuple>
#include <utility>

#include "core/accumulate.h"
#include "core/launch.cuh"

namespace rk {

// An array of floats, or of structs of them. One that is not wanted is null, and has a count of zero.
struct SumArray {
  float* values;
  size_t size;

  template <class T>
  SumArray(T* array, size_t count)
      : values(reinterpret_cast<float*>(array)), size(count * sizeof(T) / sizeof(float)) {}

  void clear(const Stream& stream) const { stream.clear(values, size * sizeof(float)); }
};

// In both kinds, `at` counts floats. A term is one, two or four of them, and lies at a multiple of its size.
struct FloatSum {
  float* values;

  __device__ explicit operator bool() const { return values; }

  __device__ void add(size_t at, float term) const { atomicAdd(values + at, term); }

  template <class Vector>
  __device__ void add(size_t at, Vector term) const {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
    atomicAdd(reinterpret_cast<Vector*>(values + at), term);
#else
#pragma unroll
    for (int k = 0; k < sizeof term / sizeof(float); ++k) add(at + k, (&term.x)[k]);
#endif
  }
};

struct ExactSum {
  float* values;  // until the end, the exponent of each element's largest term, as an integer
  unsigned long long* units;
  size_t size;
  bool sizing;  // whether this is the first run

  __device__ explicit operator bool() const { return values; }

  template <class Term>
  __device__ void add(size_t at, Term term) const {
    constexpr int kSize = sizeof term / sizeof(float);
    struct Floats {
      float of[kSize];
    };
    const auto terms = std::bit_cast<Floats>(term);
    const auto largest = std::bit_cast<Floats>(__ldcg(reinterpret_cast<const Term*>(values + at)));
#pragma unroll
    for (int k = 0; k < kSize; ++k) add_one(at + k, terms.of[k], __float_as_int(largest.of[k]));
  }

  // Leaves the element's sum in `values`.
  __device__ void finish(size_t at) const {
    const int largest = __float_as_int(values[at]);
    if (largest == kNotFinite) {
      values[at] = units[at] == kRising ? INFINITY : units[at] == kFalling ? -INFINITY : NAN;
    } else if (largest) {
      values[at] = ldexpf(float(int64_t(units[at])), -shift(largest));
    }
  }

 private:
  // The largest term is under 2^kBits units. So 2^33 terms cannot overflow, and each is rounded 64 times
  // more finely than float32 rounds the largest.
  static constexpr int kBits = 30;
  static constexpr int kMantissaBits = 23, kBias = 127, kNotFinite = 255;
  // What `units` holds once a term is not finite: a bit for each infinity, and both for NaN.
  static constexpr unsigned long long kRising = 1, kFalling = 2;

  __device__ static int shift(int largest) { return kBits - 1 - (largest - kBias); }

  __device__ void add_one(size_t at, float term, int largest) const {
    const int exponent = __float_as_uint(term) >> kMantissaBits & kNotFinite;
    if (sizing) {
      if (exponent > largest) atomicMax(reinterpret_cast<int*>(values + at), exponent);
    } else if (exponent == kNotFinite) {
      atomicOr(units + at, term > 0.f ? kRising : term < 0.f ? kFalling : kRising | kFalling);
    } else if (exponent && largest != kNotFinite) {
      atomicAdd(units + at, int64_t(__float2int_rn(ldexpf(term, shift(largest)))));
    }
  }
};

static __global__ void finish_sum(ExactSum sum) {
  if (thread_index() < sum.size) sum.finish(thread_index());
}

// `launch` takes a sum for each array, and may be called twice: its kernels must write nothing else.
// The arrays are zero on entry, and `scratch` has sums_bytes() for all of them.
template <class Launch, class... Arrays>
void add_up(const Device& device, void* scratch, const Launch& launch, Arrays... arrays) {
  if (!device.repeatable) return launch(FloatSum{arrays.values}...);

  const Stream stream(device);
  auto* next = static_cast<unsigned long long*>(scratch);
  const auto sum_for = [&](const SumArray& array) {
    return ExactSum{array.values, std::exchange(next, next + array.size), array.size};
  };
  std::array sums = {sum_for(arrays)...};
  stream.clear(scratch, reinterpret_cast<char*>(next) - static_cast<char*>(scratch));
  for (const bool sizing : {true, false}) {
    for (ExactSum& sum : sums) sum.sizing = sizing;
    std::apply(launch, sums);
  }
  for (const ExactSum& sum : sums) stream.launch(finish_sum, sum.size, sum);
}

}  // namespace rk
