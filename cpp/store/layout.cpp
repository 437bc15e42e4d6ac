#include "store/layout.h"

#include <stdexcept>
#include <utility>

namespace gradpool {

Layout::Layout(std::vector<Tensor> tensors) : tensors_(std::move(tensors)) {
  constexpr size_t kLargest = size_t{1} << 56;  // far from overflow in all that is derived from it
  for (Tensor& tensor : tensors_) {
    if (tensor.dtype > DType::kUInt64) throw std::invalid_argument("unknown dtype");
    if (tensor.count > kLargest || wide_bytes_ > kLargest) {
      throw std::invalid_argument("the model is too large to address");
    }
    tensor.buffer |= !is_float(tensor.dtype);
    tensor.bytes = tensor.count * item_size(tensor.dtype);
    tensor.offset = bytes_;
    tensor.wide_offset = wide_bytes_;
    bytes_ += padded(tensor.bytes);
    wide_bytes_ += padded(tensor.count * wide_size(tensor.dtype));
    all_.push_back(static_cast<uint32_t>(all_.size()));
  }
}

void Layout::check(const std::vector<uint32_t>& indices) const {
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= size() || (i > 0 && indices[i] <= indices[i - 1])) {
      throw std::invalid_argument("tensor indices must increase and lie within the model");
    }
  }
}

size_t Layout::packed_bytes(const std::vector<uint32_t>& indices) const {
  if (indices.size() == size()) return bytes_;
  size_t total = 0;
  for (uint32_t index : indices) total += padded(tensors_[index].bytes);
  return total;
}

}  // namespace gradpool
