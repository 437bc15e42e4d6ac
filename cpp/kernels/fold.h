// Element-wise maximum and minimum, and integer sums. Only for kernels.cpp.
#pragma once

#include "kernels/kernels.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

template <class T>
struct IntegerVector {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Integer = Plain<T, typename IntegerVector<T>::Type>;

// output = op(... op(terms[0], terms[1]) ..., terms[n - 1]), element by element.
template <class Format, class Op>
void fold_with(const Term* terms, size_t term_count, void* output, size_t begin, size_t end,
               Op op) {
  for_lanes<Format>(begin, end, [&](auto at) GRADPOOL_INLINE_LAMBDA {
    auto value = at.read(terms[0].data);
    for (size_t k = 1; k < term_count; ++k) value = op(value, at.read(terms[k].data));
    at.write(output, value);
  });
}

// Sums use `Wrapping`, the unsigned type of the same size, where overflow is defined.
template <class Format, class Wrapping = Format>
void fold_format(Fold fold, const Term* terms, size_t term_count, void* output, size_t begin,
                 size_t end) {
  switch (fold) {
    case Fold::kSum:
      return fold_with<Wrapping>(terms, term_count, output, begin, end,
                                 [](auto a, auto b) { return a + b; });
    case Fold::kMax:
      return fold_with<Format>(terms, term_count, output, begin, end,
                               [](auto a, auto b) { return ((b > a) | (b != b)) ? b : a; });
    case Fold::kMin:
      return fold_with<Format>(terms, term_count, output, begin, end,
                               [](auto a, auto b) { return ((b < a) | (b != b)) ? b : a; });
  }
}

}  // namespace
}  // namespace gradpool
