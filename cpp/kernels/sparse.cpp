// Finds a block's largest magnitudes by counting, not sorting. Compiled once for each instruction
// set. Magnitudes order as their bits do, so it compares integers, and every set agrees.
#include "kernels/sparse.h"

#include "kernels/simd.h"

namespace gradpool {
namespace {

constexpr size_t kLanes = sizeof(I32) / sizeof(int32_t);
constexpr size_t kColumns = 256;  // a block is read as rows of this many values
constexpr size_t kMaskBits = 32;

// `magnitudes` is padded with zeros to a whole vector.
GRADPOOL_INLINE size_t count_above(const int32_t* magnitudes, size_t count, int32_t bound) {
  I32 counts{};
  for (size_t i = 0; i < count; i += kLanes) counts -= load<I32>(magnitudes + i) > bound;
  int32_t total = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) total += counts[lane];
  return total;
}

// The magnitude that is `rank`th from the top, or 0, without its bits below `lowest_bit`.
int32_t nth_largest(const int32_t* magnitudes, size_t count, size_t rank, int lowest_bit) {
  int32_t found = 0;
  for (int bit = 30; bit >= lowest_bit; --bit) {
    const int32_t reaches = count_above(magnitudes, count, (found | 1 << bit) - 1) >= rank;
    found |= reaches << bit;
  }
  return found;
}

// A bit for each of kMaskBits magnitudes, set if it is at least `bound`.
GRADPOOL_INLINE uint32_t mask_from(const int32_t* magnitudes, int32_t bound) {
  U32 lane_bits{}, bits{};
  for (size_t lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
  for (size_t i = 0; i < kMaskBits; i += kLanes) {
    bits |= bits_as<U32>(load<I32>(magnitudes + i) >= bound) & lane_bits << i;
  }
  const uint64_t halves = union_of_lanes(bits_as<U64>(bits));
  return halves | halves >> 32;
}

size_t largest(const float* values, size_t count, size_t kept, uint16_t* positions) {
  alignas(kCacheLine) int32_t magnitudes[kSparseBlock + kLanes], peaks[kColumns];
  const size_t padded = (count + kColumns - 1) / kColumns * kColumns;
  for (size_t i = 0; i < count; ++i) magnitudes[i] = bits_as<int32_t>(values[i]) & INT32_MAX;
  for (size_t i = count; i < padded; ++i) magnitudes[i] = 0;

  // At least `kept` values reach the `kept`th highest of the columns' peaks, and usually few more.
  for (size_t column = 0; column < kColumns; column += kLanes) {
    I32 peak{};
    for (size_t row = 0; row < padded; row += kColumns) {
      const I32 next = load<I32>(magnitudes + row + column);
      peak = next > peak ? next : peak;
    }
    store(peaks + column, peak);
  }
  const int32_t rough = nth_largest(peaks, kColumns, kept, 18);

  // Those candidates move to the front.
  size_t candidates = 0;
  for (size_t begin = 0; begin < padded; begin += kMaskBits) {
    for (uint32_t mask = mask_from(magnitudes + begin, rough ? rough : 1); mask; mask &= mask - 1) {
      const size_t position = begin + __builtin_ctz(mask);
      positions[candidates] = position;
      magnitudes[candidates++] = magnitudes[position];
    }
  }
  if (candidates <= kept) return candidates;
  store(magnitudes + candidates, I32{});

  const int32_t least = nth_largest(magnitudes, candidates, kept, 0);
  size_t ties = kept - count_above(magnitudes, candidates, least), found = 0;
  for (size_t i = 0; i < candidates; ++i) {
    const bool tie = magnitudes[i] == least && ties > 0;
    positions[found] = positions[i];
    found += (magnitudes[i] > least) | tie;
    ties -= tie;
  }
  return found;
}

}  // namespace

namespace GRADPOOL_ISA::sparse {
extern const SparseKernels kKernels;
const SparseKernels kKernels = {largest};
}  // namespace GRADPOOL_ISA::sparse

}  // namespace gradpool
