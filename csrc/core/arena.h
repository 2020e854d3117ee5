// Workspace allocation. Kernels allocate nothing: Python asks how many bytes a call needs, and passes them
// in.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace rk {

// Bump allocator over a workspace that the caller owns. With no workspace it only adds up the size.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  template <class T>
  T* allocate(size_t count) {
    T* array = reinterpret_cast<T*>(base_ + used_);
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    add_redzone(array, count * sizeof(T));
    return array;
  }
  size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 256;

  // Poisons a gap after the array. ASan sees a workspace as one block, and would miss an overrun into the
  // next.
  void add_redzone([[maybe_unused]] const void* array, [[maybe_unused]] size_t bytes) {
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

// The bytes that the constructor Layout(arena, arguments...) allocates.
template <class Layout, class... Arguments>
size_t arena_bytes(const Arguments&... arguments) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, arguments...);
  return arena.used();
}

// The two workspaces of an op. `saved` lives from the forward pass to the backward pass. Unless `allocated`,
// a pass is a dry run that only adds up their sizes.
struct OpMemory {
  Arena saved, scratch;
  bool allocated = false;
};

}  // namespace rk
