// Which rule steps each tensor, and what the optimizers remember between steps.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "store/layout.h"
#include "store/region.h"

namespace gradpool {

// The optimizer's class in gradpool.optim. Null for kNone, and for a number that is no optimizer.
const char* name_of(Optimizer optimizer);

// Whether its passes need Pass::correction1 and correction2.
bool corrects_bias(Optimizer optimizer);

// The rule of each tensor, as torch's parameter groups give it. Immutable.
class Rules {
 public:
  // `groups` gives each tensor's index into `rules`; left empty, all tensors take the first rule.
  Rules(std::vector<Rule> rules, std::vector<uint32_t> groups);

  bool fits(const Layout& layout) const {
    return groups_.empty() || groups_.size() == layout.size();
  }
  const Rule& of(uint32_t index) const { return rules_[groups_.empty() ? 0 : groups_[index]]; }

 private:
  std::vector<Rule> rules_;
  std::vector<uint32_t> groups_;
};

// A slot is the number of one of a tensor's state arrays: those of Pass::state, then Pass::master.
inline constexpr int kMasterSlot = kStateSlots;
inline constexpr int kSlots = kStateSlots + 1;

// The slots a rule uses, as a bit mask.
uint8_t slots_of(const Rule& rule);

// The optimizer state of every tensor of a model, which each step updates in place. Not
// thread-safe.
class OptimizerState {
 public:
  // What is known of one tensor, apart from its arrays.
  struct Record {
    Optimizer optimizer = Optimizer::kNone;  // fixed by the tensor's first step
    uint64_t steps = 0;
    uint8_t slots = 0;  // a bit for each array in use
  };

  explicit OptimizerState(std::shared_ptr<const Layout> layout);

  const std::shared_ptr<const Layout>& layout() const { return layout_; }
  const Record& record(uint32_t index) const { return records_.at(index); }

  // The record's slots must be reserved. Never throws.
  void set_record(uint32_t index, const Record& record);

  // Maps the memory of these slots, for all tensors. It starts as zeros.
  void reserve(uint8_t slots);

  // A tensor's array, in its wide type, in a reserved slot.
  std::byte* array(uint32_t index, int slot) const {
    return memory_[slot]->data() + (*layout_)[index].wide_offset;
  }

  // The first of these tensors that has been stepped by another optimizer than `rules` gives it.
  std::optional<uint32_t> conflict(const Rules& rules, const std::vector<uint32_t>& indices) const;

  size_t resident_bytes() const { return resident_bytes_; }

 private:
  std::shared_ptr<const Layout> layout_;
  std::vector<Record> records_;
  std::array<std::shared_ptr<Region>, kSlots> memory_;
  size_t resident_bytes_ = 0;
};

}  // namespace gradpool
