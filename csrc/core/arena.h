// Kernels allocate nothing: Python asks how many bytes a call needs, and hands them in.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace rk {

// Cuts arrays from a workspace that the caller owns. With no workspace it only adds up the size.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* take(size_t count) {
    T* array = reinterpret_cast<T*>(base_ + used_);
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    fence(array, count * sizeof(T));
    return array;
  }
  size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 256;

  // To ASan a workspace is one block, so it would miss an array running into the next without a gap to guard.
  void fence([[maybe_unused]] const void* array, [[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    used_ += kAlignment;
    if (!base_) return;
    ASAN_POISON_MEMORY_REGION(array, base_ + used_ - reinterpret_cast<uintptr_t>(array));
    ASAN_UNPOISON_MEMORY_REGION(array, bytes);
#endif
  }

  uintptr_t base_;
  size_t used_ = 0;
};

// What Layout(arena, arguments...) takes from the arena.
template <class Layout, class... Arguments>
size_t bytes_of(const Arguments&... arguments) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, arguments...);
  return arena.used();
}

// `kept` lives from the forward pass to the backward one. Without memory, a pass only adds up the sizes.
struct Memory {
  Arena kept, scratch;
  bool present = false;
};

}  // namespace rk
