// SparseLoCo's blocks (Sarfi and others, 2025), whose bytes codec.h gives.
//
// Positions are Elias-Fano coded: their low bits as they are, and their high bits in unary. At a
// density of 1/64 that takes 8 bits a position, and every block has the same size.
#include <bit>

#include "compression/formats.h"

namespace gradpool {
namespace {

constexpr size_t kBins = 4, kLowBits = 6, kLowMask = (1 << kLowBits) - 1;

size_t bitmap_bytes(size_t count, size_t kept) {
  return (kept + ((count - 1) >> kLowBits) + 7) / 8;
}

size_t block_bytes(size_t count, size_t kept) {
  return count ? kBins * sizeof(float) + kept + bitmap_bytes(count, kept) : 0;
}

}  // namespace

size_t SparseLoCoEncoding::bytes(size_t count) const {
  const size_t rest = count % kStep;
  return count / kStep * block_bytes(kStep, kept(kStep)) + block_bytes(rest, kept(rest));
}

void SparseLoCoEncoding::encode(const float* values, size_t count, std::byte* to) const {
  uint16_t positions[kStep];
  const size_t room = kept(count), found = sparse_kernels().largest(values, count, room, positions);
  std::memset(to, 0, block_bytes(count, room));
  std::byte *const codes = to + kBins * sizeof(float), *const bitmap = codes + room;

  double total = 0, sums[kBins] = {}, members[kBins] = {};
  for (size_t i = 0; i < found; ++i) total += std::abs(values[positions[i]]);
  for (size_t i = 0; i < found; ++i) {
    const double value = values[positions[i]];
    const size_t bin = (value < 0) + 2 * (std::abs(value) * static_cast<double>(found) > total);
    sums[bin] += value;
    members[bin] += 1;
    codes[i] = static_cast<std::byte>(bin << kLowBits | (positions[i] & kLowMask));
    const size_t bit = i + (positions[i] >> kLowBits);
    bitmap[bit / 8] |= std::byte{1} << bit % 8;
  }
  for (size_t bin = 0; bin < kBins; ++bin) {
    if (members[bin] > 0) write_element(to, bin, static_cast<float>(sums[bin] / members[bin]));
  }
}

bool SparseLoCoEncoding::decode(const std::byte* from, size_t count, float* values) const {
  const size_t room = kept(count), bytes = bitmap_bytes(count, room);
  const std::byte *const codes = from + kBins * sizeof(float), *const bitmap = codes + room;
  std::fill_n(values, count, 0.f);
  size_t found = 0, lowest = 0;
  for (size_t begin = 0; begin < bytes; begin += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bitmap + begin, std::min(sizeof(word), bytes - begin));
    for (; word; word &= word - 1, ++found) {
      if (found == room) return false;
      const auto code = static_cast<size_t>(codes[found]);
      const size_t high = 8 * begin + std::countr_zero(word) - found;
      const size_t position = high << kLowBits | (code & kLowMask);
      if (position < lowest || position >= count) return false;
      values[position] = read_element<float>(from, code >> kLowBits);
      lowest = position + 1;
    }
  }
  return true;
}

}  // namespace gradpool
