// A Batch is a few vectors that are computed on as one. The fused pass tests its options inside its
// loop, and with a single vector for each turn those branches would cost more than the arithmetic.
// Only for kernels.cpp.
#pragma once

#include "kernels/simd.h"

namespace gradpool {
namespace {

constexpr size_t kBatch = kVectorBytes == 64 ? 2 : 4;  // two cache lines, where registers allow

template <class V>
struct Batch {
  V parts[kBatch];
};

// The batch of make(0), make(1), ...
template <class Make>
GRADPOOL_INLINE auto batch_of(Make make) {
  Batch<decltype(make(0))> batch;
#pragma GCC unroll 4
  for (size_t i = 0; i < kBatch; ++i) batch.parts[i] = make(i);
  return batch;
}

// The batch whose part i is `expression`, which may use `i`.
#define GRADPOOL_EACH(expression) \
  batch_of([&](size_t i) GRADPOOL_INLINE_LAMBDA { return expression; })

// Part i of an operand. A scalar is the same in every part.
template <class V>
GRADPOOL_INLINE V part(const Batch<V>& batch, size_t i) {
  return batch.parts[i];
}
GRADPOOL_INLINE float part(float scalar, size_t) { return scalar; }
GRADPOOL_INLINE double part(double scalar, size_t) { return scalar; }

template <class T>
concept Operand = requires(T value) { part(value, 0); };

#define GRADPOOL_OPERATOR(op)                                                      \
  GRADPOOL_INLINE auto operator op(const Operand auto& a, const Operand auto& b) { \
    return GRADPOOL_EACH(part(a, i) op part(b, i));                                \
  }                                                                                \
  template <class V>                                                               \
  GRADPOOL_INLINE void operator op## = (Batch<V> & a, const auto& b) {             \
    a = a op b;                                                                    \
  }
GRADPOOL_OPERATOR(+)
GRADPOOL_OPERATOR(-)
GRADPOOL_OPERATOR(*)
GRADPOOL_OPERATOR(/)
#undef GRADPOOL_OPERATOR

template <class V>
GRADPOOL_INLINE Batch<V> root(const Batch<V>& x) {
  return GRADPOOL_EACH(root(x.parts[i]));
}

template <class V>
GRADPOOL_INLINE void load_into(Batch<V>& batch, const char* from) {
  batch = GRADPOOL_EACH(load<V>(from + i * sizeof(V)));
}

template <class V>
GRADPOOL_INLINE void store(void* to, const Batch<V>& batch) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kBatch; ++i) store(static_cast<V*>(to) + i, batch.parts[i]);
}

template <class V>
GRADPOOL_INLINE void store_streaming(void* to, const Batch<V>& batch) {
#pragma GCC unroll 4
  for (size_t i = 0; i < kBatch; ++i) store_streaming(static_cast<V*>(to) + i, batch.parts[i]);
}

template <class V>
GRADPOOL_INLINE double sum_of_lanes(const Batch<V>& batch) {
  V sum{};
  for (const V& each : batch.parts) sum += each;
  double total = 0;
  for (size_t lane = 0; lane < sizeof(V) / sizeof(sum[0]); ++lane) total += sum[lane];
  return total;
}

// The bitwise or of a batch's vectors.
template <class V>
GRADPOOL_INLINE U64 union_of_bits(const Batch<V>& batch) {
  U64 bits{};
#pragma GCC unroll 4
  for (const V& each : batch.parts) bits |= bits_as<U64>(each);
  return bits;
}

// The same format (see simd.h), but moving a Batch at a time.
template <class Format>
struct Batched {
  using Stored = typename Format::Stored;
  using Packed = Batch<typename Format::Packed>;
  using Scalar = typename Format::Scalar;
  using Vector = Batch<typename Format::Vector>;
  static GRADPOOL_INLINE Vector widen(const Packed& x) {
    return GRADPOOL_EACH(Format::widen(x.parts[i]));
  }
  static GRADPOOL_INLINE Packed narrow(const Vector& x) {
    return GRADPOOL_EACH(Format::narrow(x.parts[i]));
  }
};

}  // namespace
}  // namespace gradpool
