// Where each tensor of a model lies in a flat block of memory. Immutable, so shared freely.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/kernels.h"

namespace gradpool {

inline constexpr size_t kAlignment = 64;

constexpr size_t padded(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
constexpr bool is_float(DType dtype) { return dtype <= DType::kBFloat16; }
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}
constexpr size_t item_size(DType dtype) {
  constexpr size_t kSizes[] = {4, 8, 2, 2, 1, 1, 1, 2, 2, 4, 4, 8, 8};
  return kSizes[static_cast<size_t>(dtype)];
}
constexpr size_t wide_size(DType dtype) { return is_half(dtype) ? 4 : item_size(dtype); }

// A tensor's type, size and place; not its values.
struct Tensor {
  DType dtype = DType::kFloat32;
  size_t count = 0;
  bool buffer = false;  // no optimizer touches it; always so for integers

  // Filled in by Layout.
  size_t bytes = 0;
  size_t offset = 0;       // in a block of the tensors' own types
  size_t wide_offset = 0;  // in a block of their wide types

  bool operator==(const Tensor&) const = default;
};

// A model's tensors, laid end to end with each on a 64-byte boundary.
class Layout {
 public:
  // Throws std::invalid_argument for an unknown dtype or a size no machine could address.
  explicit Layout(std::vector<Tensor> tensors);

  size_t size() const { return tensors_.size(); }
  const Tensor& operator[](size_t index) const { return tensors_[index]; }
  size_t bytes() const { return bytes_; }
  size_t wide_bytes() const { return wide_bytes_; }

  // Whether both layouts describe the same tensors.
  bool matches(const Layout& other) const { return this == &other || tensors_ == other.tensors_; }

  // 0, 1, ..., size() - 1.
  const std::vector<uint32_t>& all() const { return all_; }

  // Throws std::invalid_argument unless the indices are in range and strictly increasing.
  void check(const std::vector<uint32_t>& indices) const;

  // The size of these tensors laid end to end, each padded to the alignment.
  size_t packed_bytes(const std::vector<uint32_t>& indices) const;

 private:
  std::vector<Tensor> tensors_;
  std::vector<uint32_t> all_;
  size_t bytes_ = 0, wide_bytes_ = 0;
};

}  // namespace gradpool
