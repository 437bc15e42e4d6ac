// Pulls that carry a model's changes as int8 or int4, without the error building up.
//
// The server keeps a RoundedModel, a copy of the model that it changes only by moves. A move is the
// quantised difference between a tensor's true value and the copy's, so it also corrects most of
// what earlier moves missed. Each client keeps a RoundedReplica, says how many moves of each tensor
// it has, and is sent the later ones, or else the copy's whole tensor. Both sides add a move with
// the same code, so every replica has the copy's very bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "compression/catch_up.h"
#include "compression/formats.h"

namespace gradpool {

// The server's copy. Its memory is less than twice the model's. Thread-safe.
class RoundedModel {
 public:
  // `history` is not 0, and is drawn at random.
  RoundedModel(std::shared_ptr<const Layout> layout, IntegerEncoding encoding, uint64_t history);

  // Says that the round which made `version` held only these tensors, in any order. A
  // round that is not noted counts as holding them all. Never waits for a pull.
  void note_round(uint64_t version, const std::vector<uint32_t>& indices);

  // Brings the tensors of `exact` up to that version, with a move for each round that held them,
  // and returns what a client with `held` lacks. Returns null if the copy has already seen a later
  // version: the caller then tries again with that.
  std::shared_ptr<const Changes> pull(const Views& exact, uint64_t version, const Progress& held);

  size_t resident_bytes() const { return values_->resident_bytes() + moves_->resident_bytes(); }

 private:
  // What is known of one tensor.
  struct Entry {
    size_t offset;       // of its latest moves in moves_, a ring of `room`
    uint8_t room;        // how many moves are still smaller than the whole tensor
    uint8_t kept = 0;    // how many the ring holds
    uint8_t due;         // rounds since its last move, or more than `room` to start afresh
    uint64_t moves = 0;  // as in Progress
  };

  void count_rounds(uint64_t version);
  void advance(const Views& exact);
  std::shared_ptr<const Changes> reply(const std::vector<uint32_t>& indices, const Progress& held);
  std::byte* move(uint32_t index, uint64_t number) const;

  const std::shared_ptr<const Layout> layout_;
  const IntegerEncoding encoding_;
  const uint64_t history_;
  std::shared_ptr<Region> values_, moves_;

  std::mutex notes_mutex_;
  std::map<uint64_t, std::vector<bool>> notes_;  // by version, then by tensor

  std::mutex mutex_;  // guards the regions' contents and everything below
  uint64_t version_ = 0;
  std::vector<Entry> entries_;
  SharedChanges replies_;
};

// A client's copy of a RoundedModel. Thread-safe.
class RoundedReplica {
 public:
  RoundedReplica(std::shared_ptr<const Layout> layout, IntegerEncoding encoding);

  const Layout& layout() const { return *layout_; }
  Progress progress(const std::vector<uint32_t>& indices);

  // The size of a plan's payload. Throws std::invalid_argument if the plan is malformed.
  size_t payload_bytes(const std::vector<uint32_t>& indices, const CatchUp& plan) const;

  // Takes in a payload, and copies the resulting tensors to `target`. Returns false, with nothing
  // changed, if the moves do not start from where this replica stands.
  bool apply(const CatchUp& plan, const std::byte* payload, const Views& target);

 private:
  const std::shared_ptr<const Layout> layout_;
  const IntegerEncoding encoding_;
  const std::shared_ptr<Region> values_;
  std::mutex mutex_;
  Progress progress_;  // of every tensor
};

}  // namespace gradpool
