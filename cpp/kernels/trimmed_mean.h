// The trimmed mean of a pass's terms, of which the median is one case. Only for kernels.cpp.
//
// A few elements of every term are copied into the workspace, a row for each term. A sorting
// network then orders each column, many columns at a time and with no branch on the data, and the
// rows in the middle are averaged.
#pragma once

#include <type_traits>

#include "kernels/batch.h"
#include "kernels/kernels.h"
#include "kernels/parameter.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

// Maps floats to integers that sort as -inf < ... < -0 < +0 < ... < +inf < NaN. The processors'
// own minimum and maximum of floats disagree about signed zeros and NaNs.
template <class Floats, class Integer>
struct SortKeys {
  using Keys = decltype(Floats{} < Floats{});  // as many signed integers, of the same size
  static constexpr int kSignBit = 8 * sizeof(Integer) - 1;
  static constexpr Integer kMagnitude = ~(Integer{1} << kSignBit);  // also the bits of a NaN

  static GRADPOOL_INLINE Keys encode(Floats x) { return flip(bits_as<Keys>(with_one_nan(x))); }
  static GRADPOOL_INLINE Floats decode(Keys keys) { return bits_as<Floats>(flip(keys)); }

  // Gives every NaN the same bits: the sign and payload that arithmetic leaves vary by processor.
  static GRADPOOL_INLINE Floats with_one_nan(Floats x) {
    return x == x ? x : bits_as<Floats>(Keys{} + kMagnitude);
  }

 private:
  // Reverses the order of the negative numbers. It is its own inverse.
  static GRADPOOL_INLINE Keys flip(Keys bits) { return bits ^ ((bits >> kSignBit) & kMagnitude); }
};

template <class S>
using SortKeysOf =
    std::conditional_t<sizeof(S) == 4, SortKeys<F32, int32_t>, SortKeys<F64, int64_t>>;

constexpr size_t kRowVectors = kTrimRowBytes / kVectorBytes;

// Sorts each column of `count` rows by Batcher's merge exchange, which takes any count. The letters
// are Knuth's (The Art of Computer Programming, algorithm 5.2.2M).
template <class Keys>
void sort_columns(Keys* rows, size_t count) {
  size_t top = 1;
  while (2 * top < count) top *= 2;
  for (size_t p = top; p > 0; p /= 2) {
    for (size_t q = top, r = 0, d = p; d > 0; d = q - p, q /= 2, r = p) {
      for (size_t run = r; run + d < count; run += 2 * p) {
        for (size_t i = run; i < smaller(run + p, count - d); ++i) {
          Keys *const low = rows + i * kRowVectors, *const high = low + d * kRowVectors;
#pragma GCC unroll 8
          for (size_t column = 0; column < kRowVectors; ++column) {
            const Keys a = low[column], b = high[column];
            low[column] = a < b ? a : b;
            high[column] = a < b ? b : a;
          }
        }
      }
    }
  }
}

// The mean of one vector's columns over `count` sorted rows.
template <class S>
GRADPOOL_INLINE auto mean_of_rows(const auto* first, size_t count) {
  using Order = SortKeysOf<S>;
  const auto lowest = Order::decode(*first);
  if (count == 1) return lowest;
  // Where the sum overflows, a sum of scaled-down values takes its place. Lifting those by one
  // keeps them from becoming subnormal, which is slow, and is far below that sum's last digit.
  constexpr S kScale = 0x1p-40;
  auto sum = lowest, scaled_sum = (lowest + 1) * kScale, highest = lowest;
  for (size_t row = 1; row < count; ++row) {
    highest = Order::decode(first[row * kRowVectors]);
    sum += highest;
    scaled_sum += (highest + 1) * kScale;
  }
  const auto finite = sum - sum == 0;
  auto mean = (finite ? sum : scaled_sum) / (finite ? S(count) : S(count) * kScale);
  // Rounding must not take a mean outside its values: equal values give that very value.
  mean = mean < lowest ? lowest : mean;
  mean = mean > highest ? highest : mean;
  return Order::with_one_nan(mean);
}

// Writes the trimmed means of the elements [begin, end) to `means`, in whole vectors.
template <class Format>
__attribute__((noinline)) void trimmed_means(const Pass& pass, size_t begin, size_t end,
                                             typename Format::Vector* means) {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  using Order = SortKeysOf<S>;
  using Keys = typename Order::Keys;
  constexpr size_t kColumns = kTrimRowBytes / sizeof(S), kLanes = sizeof(V) / sizeof(S);
  const size_t count = pass.term_count, dropped = pass.dropped;
  const size_t ahead = kTrimRowBytes + 2 * kPrefetchBytes / count;
  Keys* const rows = static_cast<Keys*>(pass.workspace);

  for (; begin < end; begin += kColumns) {
    const size_t stop = smaller(begin + kColumns, end);
    for (size_t k = 0; k < count; ++k) {
      const Term term = pass.terms[k];
      const bool damped = term.coefficient != 1, blends = damped && pass.blends;
      Keys* keys = rows + k * kRowVectors;
      for_lanes<Format>(begin, stop, [&](auto at) GRADPOOL_INLINE_LAMBDA {
        V x = term.data ? at.read(term.data, ahead) : V{};
        if (damped) x *= S(term.coefficient);
        if (blends) {
          x += S(1 - term.coefficient) * read_parameter<Format>(at, pass.parameter, pass.master);
        }
        store(keys, GRADPOOL_EACH(Order::encode(x.parts[i])));
        keys += kBatch;
      });
    }
    sort_columns(rows, count);
    const Keys* kept = rows + dropped * kRowVectors;
    for (size_t done = begin; done < stop; done += kLanes, kept += kBatch) {
      *means++ = GRADPOOL_EACH(mean_of_rows<S>(kept + i, count - 2 * dropped));
    }
  }
}

}  // namespace
}  // namespace gradpool
