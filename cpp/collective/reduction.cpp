#include "collective/reduction.h"

#include <cstring>
#include <utility>

#include "kernels/dispatch.h"

namespace gradpool {

size_t widened(const Layout& layout, size_t offset) {
  if (offset == layout.bytes()) return layout.wide_bytes();
  const Tensor& tensor = layout[tensor_at(layout, offset)];
  return tensor.wide_offset + (offset - tensor.offset) * (is_half(tensor.dtype) ? 2 : 1);
}

Reduction::Reduction(std::shared_ptr<const Layout> layout, Op op, std::vector<RankInput> ranks)
    : layout_(std::move(layout)), op_(op), marks_(ranks.size()), items_(layout_->size()) {
  std::vector<Views> views;
  std::vector<Contribution> contributions;
  views.reserve(ranks.size());
  contributions.reserve(ranks.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].indices.size() == layout_->size()) whole_weights_.push_back(ranks[rank].weight);
    std::vector<std::byte*> data(ranks[rank].indices.size(), &marks_[rank]);
    views.push_back({layout_, std::move(ranks[rank].indices), std::move(data)});
    contributions.push_back({&views.back(), ranks[rank].weight});
  }
  combination_.emplace(layout_, contributions, nullptr,
                       op == Op::kMean ? Combination::Mode::kMean : Combination::Mode::kSum);
  for (const Combination::Item& item : combination_->items()) items_[item.index] = &item;
  terms_.reserve(ranks.size());
}

bool Reduction::apply(Stage stage, const Piece& piece, std::span<const std::byte* const> inputs,
                      std::span<void* const> outputs, bool stream) {
  Pass pass = combination_->pass(*items_[piece.index]);
  terms_.clear();
  for (const Term& term : std::span(pass.terms, pass.term_count)) {
    const std::byte* input = inputs[static_cast<const std::byte*>(term.data) - marks_.data()];
    if (stage != Stage::kAcrossHosts) {
      if (input) terms_.push_back({input, term.coefficient, false});
    } else if (std::ranges::find(terms_, input, &Term::data) == terms_.end()) {
      terms_.push_back({input, 1, true});
    }
  }
  // No later stage reads the sum of a host that has no terms.
  if (stage == Stage::kWithinHost && terms_.empty()) return true;

  const size_t count = piece.bytes / item_size(pass.dtype);
  if (is_float(pass.dtype) && (op_ == Op::kMean || op_ == Op::kSum)) {
    pass.terms = terms_.data();
    pass.term_count = terms_.size();
    pass.outputs = outputs.data();
    pass.output_count = outputs.size();
    pass.stream = stream;
    pass.cached_outputs = outputs.size() - 1;
    pass.checks = true;
    if (stage == Stage::kWithinHost) pass.divisor = 1, pass.wide_outputs = true;
    return kernels().run(pass, 0, count) == 0;
  }
  // Folds are exact, so a half type stays narrow even between hosts.
  const Fold fold = op_ == Op::kSum ? Fold::kSum : op_ == Op::kMin ? Fold::kMin : Fold::kMax;
  kernels().fold(fold, pass.dtype, terms_.data(), terms_.size(), outputs[0], 0, count);
  for (void* output : outputs.subspan(1)) std::memcpy(output, outputs[0], piece.bytes);
  return !is_float(pass.dtype);
}

}  // namespace gradpool
