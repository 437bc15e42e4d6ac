#include "kernels/scratch.h"

#include <atomic>
#include <bit>
#include <new>

namespace gradpool {
namespace {

// Blocks of 64 KiB to 4 MiB are kept, two for each power of two: under 16 MiB in all.
constexpr size_t kLeastBits = 16, kMostBits = 22;
std::atomic<void*> kept[kMostBits + 1][2];

// 0 for a size that is not kept.
size_t size_bits(size_t bytes) {
  const size_t bits = std::bit_width(bytes - 1);
  return bits >= kLeastBits && bits <= kMostBits ? bits : 0;
}

}  // namespace

void* allocate_scratch(size_t bytes) {
  const size_t bits = size_bits(bytes);
  if (!bits) return operator new(bytes);
  for (std::atomic<void*>& slot : kept[bits]) {
    if (void* block = slot.exchange(nullptr)) return block;
  }
  return operator new(size_t{1} << bits);
}

void free_scratch(void* block, size_t bytes) noexcept {
  if (const size_t bits = size_bits(bytes)) {
    for (std::atomic<void*>& slot : kept[bits]) {
      if (!(block = slot.exchange(block))) return;
    }
  }
  operator delete(block);
}

}  // namespace gradpool
