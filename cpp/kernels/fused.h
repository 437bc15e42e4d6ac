// The fused pass: one loop that combines the terms, takes the optimizer's step and writes the
// outputs, so that each byte crosses memory once. Only for kernels.cpp.
#pragma once

#include "kernels/batch.h"
#include "kernels/kernels.h"
#include "kernels/optimizers.h"
#include "kernels/parameter.h"
#include "kernels/simd.h"
#include "kernels/trimmed_mean.h"

namespace gradpool {
namespace {

// Hardware prefetchers follow only so many streams. More terms than this are added a group at a
// time, over a block of elements that stays in the first-level cache.
constexpr size_t kGroup = 8;
constexpr size_t kBlock = 2048;

// Up to kGroup terms, copied out of the Pass so that stores to the tensors cannot alias them.
template <class Format>
struct TermGroup {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  static constexpr bool kHalf = sizeof(S) != sizeof(typename Format::Stored);

  TermGroup(const Term* terms, size_t term_count)
      : count(term_count), ahead(count < 4 ? kPrefetchBytes : 2 * kPrefetchBytes / count) {
    for (size_t k = 0; k < count; ++k) {
      data[k] = terms[k].data;
      coefficient[k] = S(terms[k].coefficient);
      wide[k] = terms[k].wide;
    }
  }

  GRADPOOL_INLINE V add(auto at, V sum) const {
    for (size_t k = 0; k < count; ++k) {
      sum += coefficient[k] * (kHalf && wide[k] ? at.read_wide(data[k]) : at.read(data[k], ahead));
    }
    return sum;
  }

  size_t count;
  size_t ahead;  // bytes to prefetch; fewer with many terms, to fit the first-level cache
  const void* data[kGroup];
  S coefficient[kGroup];
  bool wide[kGroup];
};

// Calls body(lanes, parameter, c) over [begin, end), with c as Pass defines it.
template <class Format, class Body>
GRADPOOL_INLINE void combine(const Pass& pass, bool with_parameter, size_t begin, size_t end,
                             Body&& body) {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  // The first `early` terms are combined into `partial`, a block at a time. The rest are added in
  // the loop that calls `body`.
  const size_t early = pass.trims                 ? pass.term_count
                       : pass.term_count > kGroup ? (pass.term_count - 1) / kGroup * kGroup
                                                  : 0;
  const TermGroup<Format> last(pass.terms + early, pass.term_count - early);
  const S keep = S(pass.keep), divisor = S(pass.divisor);
  const bool keeps = keep != 0, divides = divisor != 1;
  const void* const parameter = with_parameter || keeps ? pass.parameter : nullptr;
  const void* const master = pass.master;
  const V zero = V{} * S(pass.term_count ? -1 : 1);  // -0 + x is x, signed zeros included
  V partial[kBlock * sizeof(S) / sizeof(V)];

  while (begin < end) {
    const size_t stop = early ? smaller(begin + kBlock, end) : end;
    if (pass.trims) {
      trimmed_means<Format>(pass, begin, stop, partial);
    } else {
      for (size_t first = 0; first < early; first += kGroup) {
        const TermGroup<Format> group(pass.terms + first, kGroup);
        V* sum = partial;
        for_lanes<Format>(begin, stop, [&](auto at) GRADPOOL_INLINE_LAMBDA {
          *sum = group.add(at, first ? *sum : zero);
          ++sum;
        });
      }
    }
    const V* sum = partial;
    for_lanes<Format>(begin, stop, [&](auto at) GRADPOOL_INLINE_LAMBDA {
      V p{};
      if (parameter) p = read_parameter<Format>(at, parameter, master);
      V c = last.add(at, early ? *sum++ : zero);
      if (keeps) c += keep * p;
      if (divides) c /= divisor;
      body(at, p, c);
    });
    begin = stop;
  }
}

// Stands in for an optimizer in a pass that only combines.
struct NoOptimizer {
  explicit NoOptimizer(const Pass&) {}
};

// Kernels::run for one format and one optimizer.
template <class Format, class Step>
__attribute__((noinline)) double run_range(const Pass& pass, size_t begin, size_t end) {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  constexpr bool kSteps = !__is_same(Step, NoOptimizer);
  constexpr bool kHalf = TermGroup<Format>::kHalf;
  [[maybe_unused]] const Step step(pass);
  const S clip = S(pass.clip), clip_again = S(pass.clip_again);
  const bool clips = clip != 1 || clip_again != 1;
  const bool towards = pass.towards, wide = pass.wide_outputs, stream = pass.stream;
  void* const master = pass.master;
  void* const* const outputs = pass.outputs;
  const size_t output_count = pass.output_count, cached_outputs = pass.cached_outputs;
  const void* const parameter = pass.parameter;
  V squares{};
  U64 gradient_bits{};  // of every g, or-ed together
  U64 nans{};           // every c - c, which is +0 if c is finite

  combine<Format>(pass, kSteps, begin, end, [&](auto at, V p, V c) GRADPOOL_INLINE_LAMBDA {
    if constexpr (kSteps) {
      const V g = towards ? p - c : c;
      squares += g * g;
      gradient_bits |= union_of_bits(g);
      c = step(at, p, clips ? g * clip * clip_again : g);
    } else {
      nans |= union_of_bits(c - c);
    }
    if (kHalf && master) at.write_wide(master, c);
    for (size_t k = 0; k < output_count; ++k) {
      // The parameter was just read, so its lines are cached and streaming would save nothing.
      const bool past_cache = stream && k >= cached_outputs && outputs[k] != parameter;
      if (kHalf && wide) {
        at.write_wide(outputs[k], c, past_cache);
      } else {
        at.write(outputs[k], c, past_cache);
      }
    }
  });
  if (!kSteps) return pass.checks && union_of_lanes(nans) != 0;
  const double total = sum_of_lanes(squares);
  if (total != 0) return total;
  // Tell squares that vanished from a gradient of zeros, whose norm needs no second look.
  constexpr uint64_t kSigns = sizeof(S) == 8 ? 0x8000000000000000 : 0x8000000080000000;
  return (union_of_lanes(gradient_bits) & ~kSigns) ? __DBL_MIN__ : 0;
}

// Kernels::run for one format.
template <class Format>
double run_format(const Pass& pass, size_t begin, size_t end) {
  double (*range)(const Pass&, size_t, size_t) = run_range<Format, NoOptimizer>;
  switch (pass.rule ? pass.rule->optimizer : Optimizer::kNone) {
    case Optimizer::kNone:
      break;
    case Optimizer::kSgd:
      range = run_range<Format, Sgd<Format>>;
      break;
    case Optimizer::kAdam:
    case Optimizer::kAdamW:
    case Optimizer::kSparseAdam:  // which differs only in its corrections
      range = run_range<Format, Adam<Format>>;
      break;
    case Optimizer::kAdagrad:
      range = run_range<Format, Adagrad<Format>>;
      break;
    case Optimizer::kRmsProp:
      range = run_range<Format, RmsProp<Format>>;
      break;
    case Optimizer::kYogi:
      range = run_range<Format, Yogi<Format>>;
      break;
  }
  if (!pass.stream || !pass.output_count) return range(pass, begin, end);

  // Streaming needs aligned addresses, so a short head brings the last output to a cache line.
  const size_t size =
      pass.wide_outputs ? sizeof(typename Format::Scalar) : sizeof(typename Format::Stored);
  const uintptr_t address =
      reinterpret_cast<uintptr_t>(pass.outputs[pass.output_count - 1]) + begin * size;
  const size_t aligned = smaller(begin + -address % kCacheLine / size, end);
  const double squares = range(pass, begin, aligned) + range(pass, aligned, end);
  fence_streaming();
  return squares;
}

// Kernels::sum_squares for one format.
template <class Format>
double sum_squares_format(const Pass& pass, size_t begin, size_t end) {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  constexpr size_t kSums = 16;  // element i goes to sum i % kSums, whatever the vector width
  double sums[kSums] = {};
  S values[kBlock + kSums];
  const bool towards = pass.rule && pass.towards;
  const double scale = pass.norm_scale;
  for (; begin < end; begin += kBlock) {
    const size_t count = smaller(kBlock, end - begin);
    combine<Format>(pass, towards, begin, begin + count,
                    [&](auto at, V p, V c) GRADPOOL_INLINE_LAMBDA {
                      store(values + (at.index - begin), towards ? p - c : c);
                    });
    for (size_t i = 0; i < kSums; ++i) values[count + i] = 0;
    for (size_t i = 0; i < count; i += kSums) {
      for (size_t lane = 0; lane < kSums; ++lane) {
        const double value = values[i + lane] * scale;
        sums[lane] += value * value;
      }
    }
  }
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

}  // namespace
}  // namespace gradpool
