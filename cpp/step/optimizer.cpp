#include "step/optimizer.h"

#include <bit>
#include <stdexcept>
#include <utility>

namespace gradpool {

Rules::Rules(std::vector<Rule> rules, std::vector<uint32_t> groups)
    : rules_(std::move(rules)), groups_(std::move(groups)) {
  if (rules_.empty()) throw std::invalid_argument("no rule");
  for (const Rule& rule : rules_) {
    if (!name_of(rule.optimizer)) throw std::invalid_argument("unknown optimizer");
  }
  for (uint32_t group : groups_) {
    if (group >= rules_.size()) throw std::invalid_argument("unknown parameter group");
  }
}

const char* name_of(Optimizer optimizer) {
  switch (optimizer) {
    case Optimizer::kNone:
      break;
    case Optimizer::kSgd:
      return "SGD";
    case Optimizer::kAdam:
      return "Adam";
    case Optimizer::kAdamW:
      return "AdamW";
    case Optimizer::kAdagrad:
      return "Adagrad";
    case Optimizer::kRmsProp:
      return "RMSprop";
    case Optimizer::kYogi:
      return "Yogi";
    case Optimizer::kSparseAdam:
      return "SparseAdam";
  }
  return nullptr;
}

bool corrects_bias(Optimizer optimizer) {
  switch (optimizer) {
    case Optimizer::kAdam:
    case Optimizer::kAdamW:
    case Optimizer::kSparseAdam:
      return true;
    case Optimizer::kNone:
    case Optimizer::kSgd:
    case Optimizer::kAdagrad:
    case Optimizer::kRmsProp:
    case Optimizer::kYogi:
      break;
  }
  return false;
}

uint8_t slots_of(const Rule& rule) {
  switch (rule.optimizer) {
    case Optimizer::kNone:
      break;
    case Optimizer::kSgd:
      return rule.momentum != 0 ? 0b001 : 0;
    case Optimizer::kAdam:
    case Optimizer::kAdamW:
    case Optimizer::kYogi:
    case Optimizer::kSparseAdam:
      return 0b011;
    case Optimizer::kAdagrad:
      return 0b001;
    case Optimizer::kRmsProp:
      return 0b001 | (rule.momentum != 0 ? 0b010 : 0) | (rule.centered ? 0b100 : 0);
  }
  return 0;
}

OptimizerState::OptimizerState(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)), records_(layout_->size()) {}

void OptimizerState::set_record(uint32_t index, const Record& record) {
  if (record.slots != records_[index].slots) {
    const Tensor& tensor = (*layout_)[index];
    const size_t bytes = tensor.count * wide_size(tensor.dtype);
    resident_bytes_ += bytes * std::popcount(record.slots);
    resident_bytes_ -= bytes * std::popcount(records_[index].slots);
  }
  records_[index] = record;
}

void OptimizerState::reserve(uint8_t slots) {
  for (int slot = 0; slot < kSlots; ++slot) {
    if ((slots >> slot & 1) && !memory_[slot]) {
      memory_[slot] = Region::allocate(layout_->wide_bytes());
    }
  }
}

std::optional<uint32_t> OptimizerState::conflict(const Rules& rules,
                                                 const std::vector<uint32_t>& indices) const {
  if (!rules.fits(*layout_)) throw std::invalid_argument("parameter groups of another model");
  for (uint32_t index : indices) {
    const Optimizer fixed = records_[index].optimizer;
    if (fixed != Optimizer::kNone && fixed != rules.of(index).optimizer) return index;
  }
  return std::nullopt;
}

}  // namespace gradpool
