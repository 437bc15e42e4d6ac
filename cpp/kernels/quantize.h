// Converts floats to blocks of small integers that share a scale, and back. Only for kernels.cpp.
//
// The loops are plain, and the compiler makes vector code of them for each instruction set. Every
// operation in them is correctly rounded, so all sets give the same bits.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

// Writes a block's scale to `to`, and each value's nearest multiple of it to `levels`.
template <int kBits>
GRADPOOL_INLINE void quantize_block(const float* __restrict values, size_t count, std::byte* to,
                                    uint8_t* __restrict levels) {
  int32_t peak = 0;  // magnitudes order as their bits do, and a maximum of integers vectorises
  for (size_t i = 0; i < count; ++i) {
    const int32_t magnitude = bits_as<int32_t>(values[i]) & INT32_MAX;
    peak = peak < magnitude ? magnitude : peak;
  }
  constexpr float kHighestLevel = (1 << (kBits - 1)) - 1;
  const float scale = bits_as<float>(peak) / kHighestLevel;
  store(to, scale);
  const float divisor = scale < __FLT_MIN__ ? __FLT_MIN__ : scale;
  constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the sum's low bits
  for (size_t i = 0; i < count; ++i) levels[i] = bits_as<uint32_t>(values[i] / divisor + kRounder);
}

// Calls body(begin, size) for each block. Whole blocks have a constant size, for the compiler.
template <size_t kSize>
GRADPOOL_INLINE void for_blocks(size_t count, auto body) {
  size_t begin = 0;
  for (; begin + kSize <= count; begin += kSize) body(begin, kSize);
  if (begin < count) body(begin, count % kSize);
}

void quantize_int8(const float* values, size_t count, std::byte* to) {
  for_blocks<kInt8Block>(count, [&](size_t begin, size_t size) GRADPOOL_INLINE_LAMBDA {
    quantize_block<8>(values + begin, size, to, reinterpret_cast<uint8_t*>(to + sizeof(float)));
    to += sizeof(float) + size;
  });
}

void dequantize_int8(const std::byte* from, size_t count, float* __restrict values) {
  for_blocks<kInt8Block>(count, [&](size_t begin, size_t size) GRADPOOL_INLINE_LAMBDA {
    const float scale = load<float>(from);
    from += sizeof(float);
    for (size_t i = 0; i < size; ++i) values[begin + i] = scale * static_cast<int8_t>(from[i]);
    from += size;
  });
}

void quantize_int4(const float* values, size_t count, std::byte* to) {
  for_blocks<kInt4Block>(count, [&](size_t begin, size_t size) GRADPOOL_INLINE_LAMBDA {
    uint8_t levels[kInt4Block] = {};
    quantize_block<4>(values + begin, size, to, levels);
    std::byte* __restrict const pairs = to + sizeof(float);
    const size_t bytes = (size + 1) / 2;
    for (size_t i = 0; i < bytes; ++i) {
      pairs[i] = static_cast<std::byte>((levels[2 * i] & 0xf) | levels[2 * i + 1] << 4);
    }
    to += sizeof(float) + bytes;
  });
}

void dequantize_int4(const std::byte* from, size_t count, float* __restrict values) {
  for_blocks<kInt4Block>(count, [&](size_t begin, size_t size) GRADPOOL_INLINE_LAMBDA {
    const float scale = load<float>(from);
    from += sizeof(float);
    int8_t high_nibbles[kInt4Block];  // each level times 16, which has the level's sign
    const size_t bytes = (size + 1) / 2;
    for (size_t i = 0; i < bytes; ++i) {
      high_nibbles[2 * i] = static_cast<uint8_t>(from[i]) << 4;
      high_nibbles[2 * i + 1] = static_cast<uint8_t>(from[i]) & 0xf0;
    }
    for (size_t i = 0; i < size; ++i) values[begin + i] = scale * (high_nibbles[i] >> 4);
    from += bytes;
  });
}

}  // namespace
}  // namespace gradpool
