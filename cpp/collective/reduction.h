// The arithmetic of a reduction among ranks, a piece of a tensor at a time. Weights and missing
// tensors follow Combination, so a flat reduction has the bits that a server's round would.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "step/combination.h"
#include "store/layout.h"

namespace gradpool {

// A mean takes the maximum of integers and booleans, as it does of such buffers in a round.
enum class Op : uint8_t { kMean, kSum, kMax, kMin };

// A span of bytes in a layout's packed form, with both ends aligned.
struct Range {
  size_t begin = 0, end = 0;

  size_t size() const { return end - begin; }

  // At most `bytes`, starting `at` so many from the beginning.
  Range within(size_t at, size_t bytes) const {
    return {std::min(begin + at, end), std::min(begin + at + bytes, end)};
  }

  // One of `count` nearly equal parts.
  Range part(size_t index, size_t count) const {
    const size_t step = padded((size() + count - 1) / count);
    return within(index * step, step);
  }
};

// The part of one tensor that lies in a Range.
struct Piece {
  uint32_t index;
  size_t start, bytes;  // within the tensor
  size_t at;            // within the range
};

// The tensor that holds the byte at `offset`, which is less than layout.bytes().
inline uint32_t tensor_at(const Layout& layout, size_t offset) {
  const auto starts_by = [&](uint32_t index) { return layout[index].offset <= offset; };
  return *(std::ranges::partition_point(layout.all(), starts_by) - 1);
}

// The rest of the tensor that holds the byte at an aligned `offset`.
inline Piece piece_from(const Layout& layout, size_t offset) {
  const uint32_t index = tensor_at(layout, offset);
  const size_t start = offset - layout[index].offset;
  return {index, start, layout[index].bytes - start, 0};
}

// Converts an aligned offset to the same place in a block where half types are float32.
size_t widened(const Layout& layout, size_t offset);

// Calls `body` with each Piece of a range, in order.
template <class Body>
void for_pieces(const Layout& layout, Range range, Body&& body) {
  if (range.size() == 0) return;
  for (uint32_t index = tensor_at(layout, range.begin);
       index < layout.size() && layout[index].offset < range.end; ++index) {
    const Tensor& tensor = layout[index];
    const size_t begin = std::max(range.begin, tensor.offset);
    const size_t end = std::min(range.end, tensor.offset + tensor.bytes);
    if (begin < end) body(Piece{index, begin - tensor.offset, end - begin, begin - range.begin});
  }
}

// A rank's weight in a reduction, and which tensors it has.
struct RankInput {
  double weight = 1;
  std::vector<uint32_t> indices;
};

// The plan of one reduction, which every rank makes alike from all ranks' inputs. Not thread-safe.
class Reduction {
 public:
  enum class Stage {
    kWhole,        // from every rank's values to the result
    kWithinHost,   // from one host's values to their weighted sum, in the wide type
    kAcrossHosts,  // from the hosts' sums to the result
  };

  // Throws std::invalid_argument for a weight that is negative or not finite.
  Reduction(std::shared_ptr<const Layout> layout, Op op, std::vector<RankInput> ranks);

  // Whether this is the plan for ranks of these weights that each hold every tensor.
  bool fits(const Layout& layout, Op op, const std::vector<double>& weights) const {
    return &layout == layout_.get() && op == op_ && weights == whole_weights_;
  }

  // The tensors that have a result.
  const std::vector<uint32_t>& indices() const { return combination_->indices(); }
  bool produces(uint32_t index) const { return items_[index] != nullptr; }

  // Reduces a piece of a tensor that has a result. inputs[r] points to rank r's values of it. In
  // kWithinHost that is null for the ranks of other hosts; in kAcrossHosts it is the sum of r's
  // host. Outputs may be the very memory of an input. With `stream` the last is written past the
  // cache. Returns true only if every input that has a weight is finite.
  bool apply(Stage stage, const Piece& piece, std::span<const std::byte* const> inputs,
             std::span<void* const> outputs, bool stream = false);

 private:
  std::shared_ptr<const Layout> layout_;
  Op op_;
  std::vector<double> whole_weights_;  // of the ranks that hold every tensor
  // The Combination is made before any values have arrived, with &marks_[r] in place of every
  // tensor of rank r. apply() reads a term's rank from that address and puts the real one in.
  std::vector<std::byte> marks_;
  std::optional<Combination> combination_;
  std::vector<const Combination::Item*> items_;  // by tensor
  std::vector<Term> terms_;
};

}  // namespace gradpool
