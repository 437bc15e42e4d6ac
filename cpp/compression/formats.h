// The compressed formats, a type for each, and what their users share. codec.h gives the bytes.
//
// Each format has bytes(count), the size of that many encoded elements, and largest(dtype), the
// largest magnitude that survives both the format and a tensor of that dtype. All but top-k
// have encode and decode, which work on float32 and may start at any multiple of kStep elements.
// Decoding returns false if the bytes are malformed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <stdexcept>

#include "kernels/dispatch.h"
#include "kernels/sparse.h"
#include "store/layout.h"

namespace gradpool {

inline constexpr size_t kChunk = 1024;  // elements that pass through a buffer on the stack
inline constexpr float kFloat16Max = 65504, kBFloat16Max = 0x1.fep127f;

// An element of an array that may be unaligned.
template <class T>
T read_element(const std::byte* from, size_t index) {
  T value;
  std::memcpy(&value, from + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write_element(std::byte* to, size_t index, T value) {
  std::memcpy(to + index * sizeof(T), &value, sizeof(T));
}

// Adds arrays of a dtype, each narrow or wide, with the vector kernels.
inline void add_terms(DType dtype, std::initializer_list<Term> terms, void* output, bool wide,
                      size_t count) {
  kernels().run({.dtype = dtype,
                 .terms = terms.begin(),
                 .term_count = terms.size(),
                 .outputs = &output,
                 .output_count = 1,
                 .wide_outputs = wide},
                0, count);
}

// Converts float32 to a dtype.
inline void from_floats(DType dtype, const float* values, std::byte* to, size_t count) {
  if (dtype != DType::kFloat64) return add_terms(dtype, {{values, 1, true}}, to, false, count);
  for (size_t i = 0; i < count; ++i) write_element<double>(to, i, values[i]);
}

// Converts a half type to float32.
inline void to_floats(DType half, const std::byte* from, float* values, size_t count) {
  add_terms(half, {{from, 1, false}}, values, true, count);
}

// The limit of a format whose own range is float32's.
inline float largest_for(DType dtype) {
  return dtype == DType::kFloat16 ? kFloat16Max : kBFloat16Max;
}

// "fp16" and "bf16".
struct HalfEncoding {
  static constexpr size_t kStep = kChunk;
  DType half;

  size_t bytes(size_t count) const { return 2 * count; }
  float largest(DType dtype) const { return std::min(largest_for(half), largest_for(dtype)); }
  void encode(const float* values, size_t count, std::byte* to) const {
    from_floats(half, values, to, count);
  }
  bool decode(const std::byte* from, size_t count, float* values) const {
    to_floats(half, from, values, count);
    return true;
  }
};

// "int8" and "int4".
struct IntegerEncoding {
  static constexpr size_t kStep = kChunk;
  size_t bits, block;
  Quantizer Kernels::* quantizer;

  size_t bytes(size_t count) const {
    return (count * bits + 7) / 8 + (count + block - 1) / block * sizeof(float);
  }
  float largest(DType dtype) const { return largest_for(dtype); }
  void encode(const float* values, size_t count, std::byte* to) const {
    (kernels().*quantizer).encode(values, count, to);
  }
  bool decode(const std::byte* from, size_t count, float* values) const {
    (kernels().*quantizer).decode(from, count, values);
    return true;
  }
};

inline constexpr IntegerEncoding kInt8Encoding{8, kInt8Block, &Kernels::int8};
inline constexpr IntegerEncoding kInt4Encoding{4, kInt4Block, &Kernels::int4};

// SparseLoCo. Its encode and decode take one block, which is not empty.
struct SparseLoCoEncoding {
  static constexpr size_t kStep = kSparseBlock;
  double density;

  size_t kept(size_t count) const {
    return static_cast<size_t>(std::ceil(density * static_cast<double>(count)));
  }
  size_t bytes(size_t count) const;
  float largest(DType dtype) const { return largest_for(dtype); }
  void encode(const float* values, size_t count, std::byte* to) const;
  bool decode(const std::byte* from, size_t count, float* values) const;
};

// Top-k, which has no blocks: it encodes a whole tensor at once.
struct TopKEncoding {
  double fraction;

  size_t kept(size_t count) const {
    if (count > UINT32_MAX) throw std::invalid_argument("top-k takes tensors below 2^32 elements");
    return static_cast<size_t>(std::ceil(fraction * static_cast<double>(count)));
  }
  size_t bytes(size_t count) const { return 8 * kept(count); }
  float largest(DType dtype) const { return largest_for(dtype); }
};

}  // namespace gradpool
