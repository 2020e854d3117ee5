// Atomic accumulation into arrays from many threads, optionally deterministic. A kernel is a template on
// either accumulator below.
//
// Float additions round, so their order shows in the last bits. In deterministic mode the kernel runs twice
// instead. The first run finds the largest term of each element, and the second adds the terms in fixed
// point, in a unit that is set by that term. A maximum and a sum of integers are the same in any order. Each
// element has its own unit, so the smallest gradient is as precise as the largest.
#pragma once

#include <array>
#include <bit>
#include <tuple>
#include <utility>

#include "core/accumulate.h"
#include "core/launch.cuh"

namespace rk {

// An array to accumulate into: floats, or structs of them. An unused one is null, with a count of zero.
struct AccumulatorArray {
  float* values;
  size_t size;

  template <class T>
  AccumulatorArray(T* array, size_t count)
      : values(reinterpret_cast<float*>(array)), size(count * sizeof(T) / sizeof(float)) {}

  void clear(const Stream& stream) const { stream.clear(values, size * sizeof(float)); }
};

// Accumulates with float atomics. In both accumulators, `at` is an offset in floats, and a term is one, two
// or four floats, aligned to its size.
struct AtomicAccumulator {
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

// Accumulates in fixed point, so that the result does not depend on the order of the terms.
struct DeterministicAccumulator {
  float* values;  // until `finish`, the exponent of each element's largest term, as an integer
  unsigned long long* fixed_point;
  size_t size;
  bool finding_max;  // whether this is the first run

  __device__ explicit operator bool() const { return values; }

  template <class Term>
  __device__ void add(size_t at, Term term) const {
    constexpr int kSize = sizeof term / sizeof(float);
    struct Terms {
      float data[kSize];
    };
    const auto terms = std::bit_cast<Terms>(term);
    const auto largest = std::bit_cast<Terms>(__ldcg(reinterpret_cast<const Term*>(values + at)));
#pragma unroll
    for (int k = 0; k < kSize; ++k) add_one(at + k, terms.data[k], __float_as_int(largest.data[k]));
  }

  // Converts the element's sum to a float in `values`.
  __device__ void finish(size_t at) const {
    const int largest = __float_as_int(values[at]);
    if (largest == kNotFinite) {
      values[at] = fixed_point[at] == kPlusInfinity    ? INFINITY
                   : fixed_point[at] == kMinusInfinity ? -INFINITY
                                                       : NAN;
    } else if (largest) {
      values[at] = ldexpf(float(int64_t(fixed_point[at])), -shift(largest));
    }
  }

 private:
  // The largest term is under 2^kBits units. So 2^33 terms cannot overflow, and each is rounded 64 times
  // more finely than float32 rounds the largest.
  static constexpr int kBits = 30;
  static constexpr int kMantissaBits = 23, kBias = 127, kNotFinite = 255;
  // What `fixed_point` holds once a term is not finite: a bit for each infinity, and both for NaN.
  static constexpr unsigned long long kPlusInfinity = 1, kMinusInfinity = 2;

  __device__ static int shift(int largest) { return kBits - 1 - (largest - kBias); }

  __device__ void add_one(size_t at, float term, int largest) const {
    const int exponent = __float_as_uint(term) >> kMantissaBits & kNotFinite;
    if (finding_max) {
      if (exponent > largest) atomicMax(reinterpret_cast<int*>(values + at), exponent);
    } else if (exponent == kNotFinite) {
      atomicOr(fixed_point + at, term > 0.f   ? kPlusInfinity
                                 : term < 0.f ? kMinusInfinity
                                              : kPlusInfinity | kMinusInfinity);
    } else if (exponent && largest != kNotFinite) {
      atomicAdd(fixed_point + at, int64_t(__float2int_rn(ldexpf(term, shift(largest)))));
    }
  }
};

static __global__ void finish_accumulator(DeterministicAccumulator accumulator) {
  if (thread_index() < accumulator.size) accumulator.finish(thread_index());
}

// Calls `launch` with an accumulator for each array. It may be called twice, so its kernels must write
// nothing else. The arrays are zero on entry, and `scratch` has accumulator_bytes() for all of them.
template <class Launch, class... Arrays>
void with_accumulators(const Device& device, void* scratch, const Launch& launch, Arrays... arrays) {
  if (!device.deterministic) return launch(AtomicAccumulator{arrays.values}...);

  const Stream stream(device);
  auto* next = static_cast<unsigned long long*>(scratch);
  const auto make_accumulator = [&](const AccumulatorArray& array) {
    return DeterministicAccumulator{array.values, std::exchange(next, next + array.size), array.size};
  };
  std::array accumulators = {make_accumulator(arrays)...};
  stream.clear(scratch, reinterpret_cast<char*>(next) - static_cast<char*>(scratch));
  for (const bool finding_max : {true, false}) {
    for (DeterministicAccumulator& accumulator : accumulators) accumulator.finding_max = finding_max;
    std::apply(launch, accumulators);
  }
  for (const DeterministicAccumulator& accumulator : accumulators)
    stream.launch(finish_accumulator, accumulator.size, accumulator);
}

}  // namespace rk
