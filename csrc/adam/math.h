// Adam over all of an object's arrays in one pass, on any number type of core/real.h.
//
// The arrays hold plain values, which is what the ops read. The chain rule into a field's space, and the way
// back out of it, are part of the step, so there is no pass for activations and no second copy of the values.
#pragma once

#include "core/real.h"

namespace rk::adam {

// A field starts at a multiple of this many floats, and its rates repeat after kRatePeriod of them.
constexpr int kAlignment = 8, kRatePeriod = 4, kMaxFields = 8;
constexpr float kEpsilon = 1e-15f;

enum class Space { kLinear, kLog, kLogit };

struct Field {
  size_t end;
  Space space;
  float rates[kRatePeriod];
  float low, high;
  float penalty;  // the loss has this times each value, besides what the gradient is of
};

// All of a step but its fields.
struct Mover {
  float *values, *means, *squares;
  const float* gradient;
  const float* skip;  // unless this is zero, nothing changes
  int* taken;         // counts the steps that were not skipped
  float gradient_scale, beta1, beta2;

  // A gradient that is not finite, or whose square would not be, counts as zero.
  template <class T>
  RK_HD void move(const Field& field, T rate, T given, T& value, T& mean, T& square) const {
    constexpr float kLargestGradient = 1e18f;
    T slope = given * gradient_scale + field.penalty;
    if (field.space == Space::kLog) slope *= value;
    if (field.space == Space::kLogit) slope *= value * (1.f - value);
    slope = vabs(slope) < kLargestGradient ? slope : T{};
    mean = beta1 * mean + (1 - beta1) * slope;
    square = beta2 * square + (1 - beta2) * slope * slope;
    const T change = -rate * mean / (vsqrt(square) + kEpsilon);
    T moved = value + change;
    if (field.space != Space::kLinear) moved = value * vexp2(change * (1 / kLn2));
    if (field.space == Space::kLogit) moved /= moved + (1.f - value);
    value = clamp(moved, broadcast<T>(field.low), broadcast<T>(field.high));
  }
};

// One field's part of a step, for the kernel that makes its gradient. `values` is null for none.
struct FieldStep : Mover {
  Field field;
};

struct Step : Mover {
  int count;
  Field fields[kMaxFields];

  RK_HD size_t size() const { return fields[count - 1].end; }

  // Hands over the last field, provided that it is the one at `first` and that others remain.
  FieldStep split_off(const float* first) {
    const size_t begin = count > 1 ? fields[count - 2].end : 0;
    if (count < 2 || values + begin != first) return {};
    FieldStep last = {*this, fields[--count]};
    last.values += begin, last.means += begin, last.squares += begin;
    return last;
  }
};

template <class Backend>
struct Kernels {
  Device device;

  void run(const Step& step) const;
};

}  // namespace rk::adam
