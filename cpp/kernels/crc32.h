// Shortens a message without changing its CRC-32, by carry-less multiplication, as in Intel's "Fast
// CRC Computation for Generic Polynomials Using PCLMULQDQ Instruction". zlib's tables do the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace gradpool {

#if defined(__x86_64__)
namespace detail {

[[gnu::target("pclmul")]] inline std::string fold_blocks(const char* data, size_t size,
                                                         uint32_t crc) {
  // x^(512 - 32) and x^(512 + 32) modulo the polynomial, reflected. They move a lane one block on.
  const __m128i shift = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
  const auto* words = reinterpret_cast<const __m128i*>(data);
  __m128i lanes[4];
  for (auto& lane : lanes) lane = _mm_loadu_si128(words++);
  lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(static_cast<int>(~crc)));
  for (size_t block = 1; block < size / sizeof lanes; ++block) {
    for (auto& lane : lanes) {
      const __m128i moved = _mm_xor_si128(_mm_clmulepi64_si128(lane, shift, 0x00),
                                          _mm_clmulepi64_si128(lane, shift, 0x11));
      lane = _mm_xor_si128(moved, _mm_loadu_si128(words++));
    }
  }
  return std::string(reinterpret_cast<const char*>(lanes), sizeof lanes)
      .append(reinterpret_cast<const char*>(words), size % sizeof lanes);
}

}  // namespace detail
#endif

// Fewer than 128 bytes whose CRC-32, begun at 0xFFFFFFFF, is that of `data`, begun at `crc`.
// Nothing if `data` is as short already, or the processor lacks the instruction.
inline std::optional<std::string> fold_for_crc32([[maybe_unused]] const char* data,
                                                 [[maybe_unused]] size_t size,
                                                 [[maybe_unused]] uint32_t crc) {
#if defined(__x86_64__)
  if (size >= 128 && __builtin_cpu_supports("pclmul")) return detail::fold_blocks(data, size, crc);
#endif
  return std::nullopt;
}

}  // namespace gradpool
