#include "step/combination.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <stdexcept>
#include <utility>

#include "kernels/float_mode.h"
#include "step/passes.h"

namespace gradpool {
namespace {

// The power of two that brings a sum of weights into (0.5, 1].
Weight scale_for(Weight weight) {
  int exponent = 0;
  const Weight fraction = std::frexp(weight, &exponent);
  return std::ldexp(Weight{1}, fraction == 0.5 ? 1 - exponent : -exponent);
}

// A contribution's scaled weight as its term's coefficient. For a buffer it is kept from rounding
// to 0, because a buffer may hold infinities, and 0 * infinity is NaN.
double coefficient(Weight share, const Tensor& tensor) {
  const double least = tensor.dtype == DType::kFloat64 ? std::numeric_limits<double>::denorm_min()
                                                       : std::numeric_limits<float>::denorm_min();
  return std::max(static_cast<double>(share), tensor.buffer ? least : 0);
}

// Adds `more` to `held`. Both are sorted sets of tensor indices.
void unite(std::vector<uint32_t>& held, const std::vector<uint32_t>& more) {
  if (held == more) return;
  std::vector<uint32_t> both;
  both.reserve(std::max(held.size(), more.size()));
  std::set_union(held.begin(), held.end(), more.begin(), more.end(), std::back_inserter(both));
  held = std::move(both);
}

void check(const Contribution& c, const Layout& layout) {
  if (!c.tensors->layout->matches(layout)) throw std::invalid_argument("tensors of another model");
  if (!(c.weight >= 0 && std::isfinite(c.weight) && c.damping >= 0 && c.damping <= 1)) {
    throw std::invalid_argument("a weight or its damping is out of range");
  }
}

}  // namespace

Combination::Combination(std::shared_ptr<const Layout> layout,
                         const std::vector<Contribution>& contributions,
                         const Accumulator* accumulator, Mode mode)
    : layout_(std::move(layout)) {
  const bool accumulating = mode == Mode::kAccumulate;
  std::vector<uint32_t> held;
  if (accumulator) {
    if (accumulator->layout_ != layout_) throw std::invalid_argument("a sum of another model");
    if (!accumulating) held = accumulator->held_;
    weight_ = accumulator->weight_;
    withheld_ = accumulator->withheld_;
  }
  std::vector<Cursor> cursors;
  cursors.reserve(contributions.size());
  for (const Contribution& c : contributions) {
    check(c, *layout_);
    unite(held, c.tensors->indices);
    cursors.emplace_back(*c.tensors);
    if (c.counted) continue;
    weight_ += c.weight;
    withheld_ += Weight{c.weight} * (1 - c.damping);
  }
  if (weight_ == 0 && !accumulating) return;

  const Weight round_scale = mode == Mode::kSum ? 1 : scale_for(weight_);
  indices_.reserve(held.size());
  items_.reserve(held.size());
  terms_.reserve(held.size() * (contributions.size() + 1));
  std::vector<std::byte* const*> found(contributions.size());
  for (uint32_t index : held) {
    const Tensor& tensor = (*layout_)[index];
    const bool integer = !is_float(tensor.dtype);
    const Accumulator::Sum* sum =
        accumulator && accumulator->sums_[index].held ? &accumulator->sums_[index] : nullptr;

    Item item{index, terms_.size(), 0, 1, 0, sum ? sum->weight : 0, round_scale};
    for (size_t k = 0; k < contributions.size(); ++k) {
      found[k] = cursors[k].find(index);
      if (found[k]) item.weight += contributions[k].weight;
    }
    if (tensor.buffer && !integer) {
      if (item.weight == 0 && !accumulating) continue;
      item.scale = scale_for(item.weight);
      item.divisor = static_cast<double>(item.weight * item.scale);
    } else if (mode == Mode::kMean) {
      item.divisor = static_cast<double>(weight_ * item.scale);
      item.keep = static_cast<double>(withheld_ * item.scale);
    }

    // A term without weight is left out, since 0 * infinity would poison a buffer.
    if (sum && (integer || sum->weight > 0)) {
      terms_.push_back({accumulator->memory_->data() + tensor.wide_offset,
                        coefficient(item.scale / sum->scale, tensor), true});
    }
    for (size_t k = 0; k < contributions.size(); ++k) {
      const Contribution& c = contributions[k];
      if (!found[k] || (c.weight == 0 && !integer)) continue;
      const Weight share = c.weight * item.scale * (tensor.buffer ? 1 : c.damping);
      terms_.push_back({*found[k], coefficient(share, tensor), false});
    }
    item.term_count = terms_.size() - item.first_term;

    if (accumulating) {
      item.divisor = 1;
    } else if (item.term_count == 1) {  // so that the mean of one contribution is that contribution
      terms_.back().coefficient /= item.divisor;
      item.keep /= item.divisor;
      item.divisor = 1;
    }
    indices_.push_back(index);
    items_.push_back(item);
  }
}

Combination::Combination(std::shared_ptr<const Layout> layout,
                         const std::vector<Contribution>& contributions, Trimming trimming)
    : layout_(std::move(layout)), trimming_(trimming) {
  if (!(trimming.fraction >= 0 && trimming.fraction <= 0.5)) {
    throw std::invalid_argument("the fraction to trim is out of range");
  }
  std::vector<Cursor> cursors;
  cursors.reserve(contributions.size());
  for (const Contribution& c : contributions) {
    check(c, *layout_);
    unite(indices_, c.tensors->indices);
    cursors.emplace_back(*c.tensors);
  }
  items_.reserve(indices_.size());
  terms_.reserve(indices_.size() * contributions.size());
  for (uint32_t index : indices_) {
    const bool buffer = (*layout_)[index].buffer;
    const size_t first = terms_.size();
    for (size_t k = 0; k < contributions.size(); ++k) {
      if (std::byte* const* found = cursors[k].find(index)) {
        terms_.push_back({*found, buffer ? 1 : contributions[k].damping});
      } else if (!buffer && !trimming.parameters) {
        terms_.push_back({});  // a missing gradient counts as zeros
      }
    }
    items_.push_back({index, first, terms_.size() - first, 1, 0, 0, 1});
  }
}

Pass Combination::pass(const Item& item) const {
  Pass pass;
  pass.dtype = (*layout_)[item.index].dtype;
  pass.terms = terms_.data() + item.first_term;
  pass.term_count = item.term_count;
  pass.divisor = item.divisor;
  if (trimming_ && is_float(pass.dtype)) {
    const size_t count = item.term_count;
    pass.trims = true;
    pass.blends = trimming_->parameters && !(*layout_)[item.index].buffer;
    pass.dropped = std::min(static_cast<size_t>(trimming_->fraction * count), (count - 1) / 2);
  }
  return pass;
}

Accumulator::Accumulator(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)), sums_(layout_->size()) {}

void Accumulator::add(const Contribution& contribution) {
  const DefaultFloatMode float_mode;
  if (!memory_) memory_ = Region::allocate(layout_->wide_bytes());
  const Combination combination(layout_, {contribution}, this, Combination::Mode::kAccumulate);
  std::vector<uint32_t> held = held_;
  unite(held, combination.indices());

  Scratch<void*> outputs;
  Scratch<Pass> passes;
  outputs.reserve(combination.items().size());
  passes.reserve(combination.items().size());
  for (const Combination::Item& item : combination.items()) {
    Pass& pass = passes.emplace_back(combination.pass(item));
    pass.outputs = &outputs.emplace_back(memory_->data() + (*layout_)[item.index].wide_offset);
    pass.output_count = 1;
    pass.wide_outputs = true;
  }
  run_passes(*layout_, combination.indices(), passes);

  for (const Combination::Item& item : combination.items()) {
    const Tensor& tensor = (*layout_)[item.index];
    if (!sums_[item.index].resident) resident_bytes_ += tensor.count * wide_size(tensor.dtype);
    sums_[item.index] = {true, true, item.weight, item.scale};
  }
  held_ = std::move(held);
  weight_ = combination.weight();
  withheld_ = combination.withheld();
  ++count_;
}

void Accumulator::clear() {
  for (uint32_t index : held_) sums_[index].held = false;
  held_.clear();
  count_ = 0;
  weight_ = withheld_ = 0;
}

}  // namespace gradpool
