// A range coder with 32 bits of range and bytes of output.
//
// The encoder and the decoder have the same methods, which take the value to write and return the value that
// was written or read. So the syntax of a file is one function template for both.
#pragma once

#include <span>
#include <vector>

#include "core/common.h"

namespace rk::codec {

constexpr int kProbabilityBits = 15, kCertain = 1 << kProbabilityBits;
constexpr uint32_t kMinRange = 1 << 24;

class RangeEncoder {
 public:
  // `probability`, of a true bit, is from 1 to kCertain - 1.
  bool bit(bool value, int probability) {
    const uint32_t bound = (range_ >> kProbabilityBits) * probability;
    narrow(value ? 0 : bound, value ? bound : range_ - bound);
    return value;
  }

  // One of `count` equally likely values; at most 2^20.
  int uniform(int value, int count) {
    narrow(range_ / count * value, range_ / count);
    return value;
  }

  bool overrun() const { return false; }

  // Ends with one more byte. The decoder supplies the three zeros after it.
  std::vector<uint8_t> finish() {
    narrow(kMinRange - 1, kMinRange - 1);
    return std::move(bytes_);
  }

 private:
  void narrow(uint32_t offset, uint32_t range) {
    if ((low_ += offset) < offset) {
      for (size_t k = bytes_.size(); ++bytes_[--k] == 0;) continue;  // the carry
    }
    for (range_ = range; range_ < kMinRange; range_ <<= 8, low_ <<= 8) bytes_.push_back(uint8_t(low_ >> 24));
  }

  uint32_t low_ = 0, range_ = ~0u;
  std::vector<uint8_t> bytes_;
};

// Any bytes decode to values within their ranges. Past the end it reads zeros.
class RangeDecoder {
 public:
  explicit RangeDecoder(std::span<const uint8_t> bytes) : bytes_(bytes) {
    for (int k = 0; k < 4; ++k) offset_ = offset_ << 8 | next();
  }

  bool bit(bool, int probability) {
    const uint32_t bound = (range_ >> kProbabilityBits) * probability;
    const bool value = offset_ < bound;
    narrow(value ? 0 : bound, value ? bound : range_ - bound);
    return value;
  }

  int uniform(int, int count) {
    const uint32_t width = range_ / count, value = vmin<uint32_t>(offset_ / width, count - 1);
    narrow(width * value, width);
    return int(value);
  }

  // The bytes that the values so far take, as the encoder would finish them.
  size_t consumed() const { return position_ - 3; }
  bool overrun() const { return consumed() > bytes_.size(); }

 private:
  uint32_t next() { return position_++ < bytes_.size() ? bytes_[position_ - 1] : 0; }

  void narrow(uint32_t offset, uint32_t range) {
    offset_ -= offset;
    for (range_ = range; range_ < kMinRange; range_ <<= 8) offset_ = offset_ << 8 | next();
  }

  std::span<const uint8_t> bytes_;
  size_t position_ = 0;
  uint32_t offset_ = 0, range_ = ~0u;
};

}  // namespace rk::codec
