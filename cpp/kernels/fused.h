// The fused pass: weighted sum, optimizer step and writes, with each byte crossing memory once.
// Only for kernels.cpp.
#pragma once

#include "kernels/batch.h"
#include "kernels/kernels.h"
#include "kernels/optimizers.h"
#include "kernels/simd.h"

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
  size_t ahead;  // many terms share the distance, or their lines would crowd the first-level cache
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
  const size_t early = pass.term_count > kGroup ? (pass.term_count - 1) / kGroup * kGroup : 0;
  const TermGroup<Format> last(pass.terms + early, pass.term_count - early);
  const S keep = S(pass.keep), divisor = S(pass.divisor);
  const bool keeps = keep != 0, divides = divisor != 1;
  const void* const parameter = with_parameter || keeps ? pass.parameter : nullptr;
  [[maybe_unused]] const void* const master = pass.master;
  const V zero = V{} * S(pass.term_count ? -1 : 1);  // -0 + x is x, signed zeros included
  V partial[kBlock * sizeof(S) / sizeof(V)];

  while (begin < end) {
    const size_t stop = early ? smaller(begin + kBlock, end) : end;
    for (size_t first = 0; first < early; first += kGroup) {
      const TermGroup<Format> group(pass.terms + first, kGroup);
      V* sum = partial;
      for_lanes<Format>(begin, stop, [&](auto at) GRADPOOL_INLINE_LAMBDA {
        *sum = group.add(at, first ? *sum : zero);
        ++sum;
      });
    }
    const V* sum = partial;
    for_lanes<Format>(begin, stop, [&](auto at) GRADPOOL_INLINE_LAMBDA {
      V p{};
      if (parameter) p = at.read(parameter);
      if constexpr (TermGroup<Format>::kHalf) {
        if (parameter && master) {
          const V exact = at.read_wide(master);
          const V rounded = Format::widen(Format::narrow(exact));
          p = GRADPOOL_EACH(bits_as<I32>(rounded.parts[i]) == bits_as<I32>(p.parts[i])
                                ? exact.parts[i]
                                : p.parts[i]);
        }
      }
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

template <class Format, class Step>
__attribute__((noinline)) double run_range(const Pass& pass, size_t begin, size_t end) {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  constexpr bool kSteps = !__is_same(Step, NoOptimizer);
  constexpr bool kHalf = TermGroup<Format>::kHalf;
  [[maybe_unused]] const Step step(pass);
  const S clip = S(pass.clip);
  const bool towards = pass.towards, wide = pass.wide_outputs, stream = pass.stream;
  void* const master = pass.master;
  void* const* const outputs = pass.outputs;
  const size_t output_count = pass.output_count;
  const void* const parameter = pass.parameter;
  V squares{};

  combine<Format>(pass, kSteps, begin, end, [&](auto at, V p, V c) GRADPOOL_INLINE_LAMBDA {
    if constexpr (kSteps) {
      const V g = towards ? p - c : c;
      squares += g * g;
      c = step(at, p, g * clip);
    }
    if (kHalf && master) at.write_wide(master, c);
    for (size_t k = 0; k < output_count; ++k) {
      // A line that was just read is in the cache already.
      const bool past_cache = stream && outputs[k] != parameter;
      if (kHalf && wide) {
        at.write_wide(outputs[k], c, past_cache);
      } else {
        at.write(outputs[k], c, past_cache);
      }
    }
  });
  return kSteps ? sum_of_lanes(squares) : 0;
}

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
      range = run_range<Format, Adam<Format>>;
      break;
    case Optimizer::kAdagrad:
      range = run_range<Format, Adagrad<Format>>;
      break;
    case Optimizer::kRmsProp:
      range = run_range<Format, RmsProp<Format>>;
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

template <class Format>
double sum_squares_format(const Pass& pass, size_t begin, size_t end) {
  using S = typename Format::Scalar;
  using V = typename Format::Vector;
  constexpr size_t kSums = 16;  // element i goes to sum i % kSums, whatever the vector width
  double sums[kSums] = {};
  S values[kBlock + kSums];
  for (; begin < end; begin += kBlock) {
    const size_t count = smaller(kBlock, end - begin);
    combine<Format>(pass, false, begin, begin + count, [&](auto at, V, V c) GRADPOOL_INLINE_LAMBDA {
      store(values + (at.index - begin), c);
    });
    for (size_t i = 0; i < kSums; ++i) values[count + i] = 0;
    for (size_t i = 0; i < count; i += kSums) {
      for (size_t lane = 0; lane < kSums; ++lane) {
        sums[lane] += double(values[i + lane]) * double(values[i + lane]);
      }
    }
  }
  double total = 0;
  for (double sum : sums) total += sum;
  return total;
}

}  // namespace
}  // namespace gradpool
