// A pixel of the fused fit's residual on CUDA: fixed-point channels packed into 64-bit words. One atomic adds
// several channels, and integer sums agree in any order, so a fit is deterministic.
//
// Carries between channels cancel in the sum, so only the finished residual must lie within ±kRange times the
// target's peak. Each channel is stored with half its span added, which makes unpacking a shift and a mask.
#pragma once

#include "core/launch.cuh"

namespace rk::gaussians2d::cuda {

using Word = unsigned long long;

template <int Channels, int kBits>
struct FixedPoint {
  static constexpr int C = Channels, kPerWord = 64 / kBits, kWords = (C + kPerWord - 1) / kPerWord;
  static constexpr int kRange = kBits < 32 ? 8 : 32;
  static constexpr Word kHalf = Word(1) << (kBits - 1);
  static constexpr float kOne = float(kHalf / kRange);

  struct alignas(kWords * sizeof(Word)) Pixel {
    Word words[kWords];
  };

  // Packs weight · values, which are in units of 1 / kOne.
  __device__ static Pixel pack(float weight, const float* values, Word offset = 0) {
    Pixel pixel = {};
    for (int k = 0; k < C; ++k) {
      pixel.words[k / kPerWord] += (rounded_product(weight, values[k]) + offset) << (k % kPerWord * kBits);
    }
    return pixel;
  }

  __device__ static void add(Pixel* to, const Pixel& pixel) {
    for (int k = 0; k < kWords; ++k) atomicAdd(&to->words[k], pixel.words[k]);
  }

  // Unpacks the channels, in units of 1 / kOne.
  __device__ static void unpack(const Pixel& pixel, float* values) {
    for (int k = 0; k < C; ++k) {
      const unsigned field = unsigned(pixel.words[k / kPerWord] >> (k % kPerWord * kBits) & (2 * kHalf - 1));
      if constexpr (kBits < kMantissaBits) {
        constexpr unsigned kTwoToThe23 = 0x4B000000;  // as a float, its low bits count ones
        values[k] = __uint_as_float(field | kTwoToThe23) - float((1 << kMantissaBits) + kHalf);
      } else {
        values[k] = float(int(field - unsigned(kHalf)));
      }
    }
  }

 private:
  static constexpr int kMantissaBits = 23;

  // Rounds a · b to an integer. A small product needs no conversion instruction.
  __device__ static Word rounded_product(float a, float b) {
    constexpr Word kRoundingMagicBits = 0x4B400000;
    if constexpr (kBits < kMantissaBits)
      return Word(__float_as_uint(fmaf(a, b, kRoundingMagic))) - kRoundingMagicBits;
    return Word(int64_t(__float2int_rn(a * b)));
  }
};

}  // namespace rk::gaussians2d::cuda
