// Lossy encodings of tensors for slow links, with error feedback.
//
// A payload is its tensors' encodings end to end, unpadded and little-endian. For n elements:
//
//   fp16, bf16   n values
//   int8         for each block of 256: a float32 scale, then one signed byte an element
//   int4         for each block of 64: a float32 scale, then one byte for each two elements,
//                each a signed four bits, the first in the low half
//   top-k        k increasing uint32 positions, then k float32 values; k = ceil(fraction * n)
//   SparseLoCo   for each block of m <= 4096, with k = ceil(fraction * m): four float32 levels; k
//                bytes, each the low six bits of a position and above them its level's number;
//                then a bitmap of k + (m - 1) / 64 bits, in which the ith of the increasing
//                positions p sets bit i + p / 64. Zeros are not sent, so it may have fewer than k
//
// Buffers travel as they are, and so do half types under a half encoding. A value beyond the
// encoding's range is sent as the largest within it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <variant>
#include <vector>

#include "compression/formats.h"
#include "store/layout.h"
#include "store/views.h"

namespace gradpool {

// One of the encodings above. Immutable, so any thread may use it.
class Codec {
 public:
  enum class Kind : uint8_t { kFloat16, kBFloat16, kInt8, kTopK, kInt4, kSparseLoCo };

  // Error feedback, in a layout of the tensors' wide types. What the receiver will decode, plus
  // `after`, equals what was given plus `decay` * `before`, with two exceptions. `after` stays
  // finite. And if `spike` is finite, an element of it that is larger than that, or than one push
  // can carry, becomes 0.
  struct Residual {
    const Views* before;
    const Views* after;  // may be `before` itself, or null to keep nothing
    double spike = std::numeric_limits<double>::infinity();
    double decay = 1;
    // For a push that counted only in part: `after` is then these shares of `before`, and of what
    // it would have been.
    double old_share = 0, new_share = 1;
  };

  // `fraction`, in (0, 1], is for top-k and SparseLoCo.
  Codec(Kind kind, double fraction);

  // Throws std::invalid_argument unless this is int8 or int4.
  IntegerEncoding integer_encoding() const;

  size_t bytes(const Layout& layout, const std::vector<uint32_t>& indices) const;

  // `payload` has bytes() bytes. Only the half encodings can do without a residual.
  void encode(const Views& source, const Residual* residual, std::byte* payload) const;

  // Returns false, with `target` partly written, if the payload is malformed.
  bool decode(const std::byte* payload, const Views& target) const;

 private:
  bool is_raw(const Tensor& tensor) const;  // whether it travels as it is
  size_t bytes(const Tensor& tensor, size_t count) const;

  template <class Body>
  double for_ranges(const Views& views, Body body) const;

  using Format = std::variant<HalfEncoding, IntegerEncoding, TopKEncoding, SparseLoCoEncoding>;
  static Format format_of(Kind kind, double fraction);

  Format format_;
};

}  // namespace gradpool
