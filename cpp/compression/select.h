// Finds the largest magnitudes in an array without sorting or copying it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <vector>

namespace gradpool {

// The increasing positions of the `kept` largest magnitudes among `count` values of type S, with
// 0 < kept <= count. Ties go to the earlier position.
template <class S>
std::vector<uint32_t> largest_magnitudes(const std::byte* values, size_t count, size_t kept) {
  // Magnitudes order as their bits do, and in that order a NaN has a place too.
  using Bits = std::conditional_t<sizeof(S) == 8, uint64_t, uint32_t>;
  const auto magnitude = [&](size_t position) {
    Bits bits;
    std::memcpy(&bits, values + position * sizeof(Bits), sizeof(Bits));
    return static_cast<Bits>(bits << 1);
  };

  // A histogram of the leading bits narrows the search to little more than `kept` candidates.
  const int leading = count < (1 << 16) ? 8 : 14;
  const int shift = 8 * sizeof(Bits) - leading;
  std::vector<uint32_t> histogram(size_t{1} << leading);
  for (size_t position = 0; position < count; ++position) ++histogram[magnitude(position) >> shift];
  size_t bucket = histogram.size(), reached = 0;
  while (reached < kept) reached += histogram[--bucket];

  std::vector<uint32_t> positions;
  std::vector<Bits> boundary;  // the magnitudes in the last bucket reached
  positions.reserve(reached);
  boundary.reserve(histogram[bucket]);
  for (size_t position = 0; position < count; ++position) {
    const Bits bits = magnitude(position);
    if (bits >> shift < bucket) continue;
    positions.push_back(static_cast<uint32_t>(position));
    if (bits >> shift == bucket) boundary.push_back(bits);
  }

  const auto last = boundary.end() - static_cast<ptrdiff_t>(reached - kept) - 1;
  std::nth_element(boundary.begin(), last, boundary.end(), std::greater<>());
  const Bits threshold = *last;
  ptrdiff_t ties = std::count(boundary.begin(), last + 1, threshold);
  size_t size = 0;
  for (uint32_t position : positions) {
    const Bits bits = magnitude(position);
    if (bits > threshold || (bits == threshold && ties-- > 0)) positions[size++] = position;
  }
  positions.resize(size);
  return positions;
}

}  // namespace gradpool
