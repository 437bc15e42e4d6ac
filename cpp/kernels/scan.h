// Checks values for NaNs and infinities, and can copy them in the same loop. Only for kernels.cpp.
#pragma once

#include "kernels/batch.h"
#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

// The masks that check floats of any size as 64-bit words, without unpacking them: adding `bias` to
// an element's magnitude carries into its sign bit exactly when the magnitude is refused.
struct Sieve {
  uint64_t signs = 0, bias = 0;

  Sieve(DType dtype, Check check) {
    if (check == Check::kNothing) return;
    const uint64_t past_infinity = check == Check::kNan;
    const auto set = [&](uint64_t sign, uint64_t infinity, uint64_t repeat) {
      signs = sign * repeat;
      bias = (sign - infinity - past_infinity) * repeat;
    };
    if (dtype == DType::kFloat64) set(1ull << 63, 0x7ffull << 52, 1);
    if (dtype == DType::kFloat32) set(1ull << 31, 0xffull << 23, 0x0000000100000001);
    if (dtype == DType::kFloat16) set(0x8000, 0x7c00, 0x0001000100010001);
    if (dtype == DType::kBFloat16) set(0x8000, 0x7f80, 0x0001000100010001);
  }
};

// Checks `source`, and calls move(lanes, words) with each batch of it. `target` is where that
// writes.
template <class Move>
GRADPOOL_INLINE bool sift(DType dtype, const Sieve sieve, const void* source, const void* target,
                          size_t bytes, bool stream, Move move) {
  U64 carries{};
  const auto range = [&](size_t begin, size_t end) GRADPOOL_INLINE_LAMBDA {
    for_lanes<Batched<Plain<uint8_t, U64>>>(begin, end, [&](auto at) GRADPOOL_INLINE_LAMBDA {
      const Batch<U64> words = at.read(source);
      carries |= union_of_bits(GRADPOOL_EACH((words.parts[i] & ~sieve.signs) + sieve.bias));
      move(at, words);
    });
  };
  // A short head brings the target to a cache line, which streaming needs and other stores gain
  // from. It must end between elements.
  const size_t size = dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  const size_t gap = -reinterpret_cast<uintptr_t>(target) % kCacheLine;
  const size_t head = smaller(gap - gap % size, bytes);
  range(0, head);
  range(head, bytes);
  if (stream) fence_streaming();
  return (union_of_lanes(carries) & sieve.signs) == 0;
}

bool scan(DType dtype, Check check, const void* source, void* target, size_t bytes, bool stream) {
  const Sieve sieve(dtype, check);
  if (!sieve.signs && !target) return true;
  // A plain copy takes this loop too. memcpy uses `rep movsb` for middling sizes, which some AMD
  // processors run many times slower when the target lies a few bytes further into its page than
  // the source, as a large NumPy array does beside shared memory.
  return sift(dtype, sieve, source, target, bytes, stream,
              [=](auto at, const Batch<U64>& words) GRADPOOL_INLINE_LAMBDA {
                if (target) at.write(target, words, stream);
              });
}

bool relay(DType dtype, Check check, const void* source, void* slot, void* target, size_t bytes,
           bool stream) {
  return sift(dtype, Sieve(dtype, check), source, target, bytes, stream,
              [=](auto at, const Batch<U64>& words) GRADPOOL_INLINE_LAMBDA {
                const Batch<U64> held = at.read(slot);
                at.write(slot, words);
                at.write(target, held, stream);
              });
}

}  // namespace
}  // namespace gradpool
