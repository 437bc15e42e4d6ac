// Transfers that carry only the elements whose bits have changed, in either direction.
//
// The sender keeps a LosslessModel: a copy of the tensors, and each element's age, which is the
// number of moves since it last changed. A receiver that is k moves behind is sent the elements
// younger than k. So one byte an element serves every receiver, wherever it stands, and an element
// that has changed many times travels once.
//
// A tensor's part of a payload is its bytes, or else for each such element the number of elements
// skipped since the last one, as LEB128, and then its new bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "compression/catch_up.h"

namespace gradpool {

// The sender's copy. Thread-safe.
class LosslessModel {
 public:
  // `history` is not 0, and is drawn at random.
  LosslessModel(std::shared_ptr<const Layout> layout, uint64_t history);

  // Takes in the tensors of `exact`, and returns what a receiver with `held` lacks of them. A
  // tensor that was last given with the same `version` is not read again.
  std::shared_ptr<const Changes> pull(const Views& exact, uint64_t version, const Progress& held);

  size_t resident_bytes() const { return values_->resident_bytes() + ages_->resident_bytes(); }

 private:
  // What is known of one tensor.
  struct Entry {
    size_t offset;         // in ages_
    uint64_t moves = 0;    // as in Progress
    uint64_t version = 0;  // that it was last given with
  };

  void advance(const Views& exact, uint64_t version);
  CatchUp plan(const Views& exact, const Progress& held) const;
  std::byte* values_of(uint32_t index) const { return values_->data() + (*layout_)[index].offset; }
  uint8_t* ages_of(uint32_t index) const;

  const std::shared_ptr<const Layout> layout_;
  const uint64_t history_;
  std::shared_ptr<Region> values_, ages_;

  std::mutex mutex_;  // guards the regions' contents and everything below
  std::vector<Entry> entries_;
  SharedChanges replies_;
};

// A receiver's copy of a LosslessModel. Thread-safe.
class LosslessReplica {
 public:
  explicit LosslessReplica(std::shared_ptr<const Layout> layout);

  const Layout& layout() const { return *layout_; }
  Progress progress(const std::vector<uint32_t>& indices);

  // The size of a plan's payload. Throws std::invalid_argument if the plan is malformed.
  size_t payload_bytes(const std::vector<uint32_t>& indices, const CatchUp& plan) const;

  // Takes in a payload, and copies the resulting tensors to `target`. Returns false, with nothing
  // changed, if the moves do not cover those that this replica lacks. Throws std::invalid_argument
  // if the payload is malformed, and then holds none of its tensors.
  bool apply(const CatchUp& plan, const std::byte* payload, const Views& target);

 private:
  const std::shared_ptr<const Layout> layout_;
  const std::shared_ptr<Region> values_;
  std::mutex mutex_;
  Progress progress_;  // of every tensor
};

}  // namespace gradpool
