// Pointers to some or all of a model's tensors, which may be a caller's arrays, an upload or a
// version in the store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "store/layout.h"

namespace gradpool {

// Owns no tensor memory. Each tensor is contiguous and of the layout's dtype.
struct Views {
  std::shared_ptr<const Layout> layout;
  std::vector<uint32_t> indices;  // strictly increasing
  std::vector<std::byte*> data;   // one for each index

  // The given tensors laid end to end from `base`, each padded to the alignment.
  static Views packed(std::shared_ptr<const Layout> layout, std::vector<uint32_t> indices,
                      std::byte* base);

  size_t size() const { return indices.size(); }
  const Tensor& tensor(size_t position) const { return (*layout)[indices[position]]; }

  // Just these tensors. Throws std::invalid_argument unless every wanted tensor is here.
  Views select(const std::vector<uint32_t>& wanted) const;
};

// Finds tensors in a Views when asked for them in increasing order.
class Cursor {
 public:
  explicit Cursor(const Views& views) : views_(&views) {}

  // The tensor's place in `data`, or null if the views lack it.
  std::byte* const* find(uint32_t index);

  // Throws std::invalid_argument if the views lack it.
  std::byte* at(uint32_t index);

 private:
  const Views* views_;
  size_t position_ = 0;
};

// What the finite check refuses in a tensor. Buffers, such as attention masks, may hold infinities.
inline Check check_for(const Tensor& tensor) {
  return tensor.buffer ? Check::kNan : Check::kNonFinite;
}

// Whether writing `output` could change a part of `input` other than the element being written:
// some of their memory is shared, but not by the same tensor in the same place.
bool crosses(const Views& output, const Views& input);

// Copies each tensor of `source` into `target`, if there is one, and with `check` refuses NaNs
// anywhere and infinities outside buffers. Returns the lowest index refused.
std::optional<uint32_t> scan(const Views& source, const Views* target, bool check);

}  // namespace gradpool
