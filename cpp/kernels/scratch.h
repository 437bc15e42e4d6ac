// Scratch<T> is a std::vector for the per-tensor lists that a step builds and then throws away.
#pragma once

#include <cstddef>
#include <vector>

namespace gradpool {

// Allocation that keeps a few large freed blocks for the next step. With thousands of tensors,
// malloc would hand them back to the system after each step, and the next would fault them in
// again. Lock-free.
void* allocate_scratch(size_t bytes);
void free_scratch(void* block, size_t bytes) noexcept;

template <class T>
struct ScratchAllocator {
  using value_type = T;

  ScratchAllocator() = default;
  template <class U>
  ScratchAllocator(const ScratchAllocator<U>&) {}

  T* allocate(size_t count) { return static_cast<T*>(allocate_scratch(count * sizeof(T))); }
  void deallocate(T* block, size_t count) noexcept { free_scratch(block, count * sizeof(T)); }
  bool operator==(const ScratchAllocator&) const = default;
};

template <class T>
using Scratch = std::vector<T, ScratchAllocator<T>>;

}  // namespace gradpool
