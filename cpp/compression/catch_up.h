// How a replica says what it holds of a copy of a model, and how it is sent the rest. The copy
// changes by numbered steps, called moves, which may be quantised (rounded_model.h) or exact
// (lossless_model.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "store/region.h"
#include "store/views.h"

namespace gradpool {

// Where some tensors stand. A version number would not do: version 0 can be replaced, and a server
// that restarts has a new copy.
struct Progress {
  uint64_t history = 0;         // names a copy; 0 is none
  std::vector<uint64_t> moves;  // of each tensor, counting its first value; 0 if it has none

  // Of just these tensors.
  Progress select(const std::vector<uint32_t>& indices) const {
    Progress some{history, {}};
    for (uint32_t index : indices) some.moves.push_back(moves.at(index));
    return some;
  }

  // Takes over the progress of these tensors. The others keep theirs only in the same history.
  void update(const std::vector<uint32_t>& indices, const Progress& some) {
    if (some.history != history) moves.assign(moves.size(), 0);
    history = some.history;
    for (size_t i = 0; i < indices.size(); ++i) moves[indices[i]] = some.moves[i];
  }

  bool operator==(const Progress&) const = default;
};

// How a payload brings some tensors up to date. It holds their parts end to end, unpadded.
struct CatchUp {
  static constexpr uint8_t kWhole = 255;

  Progress reached;
  std::vector<uint8_t> sent;         // of each tensor: how many moves, or kWhole
  std::vector<uint64_t> sizes = {};  // of each tensor's part, if the moves are exact

  bool operator==(const CatchUp&) const = default;
};

// Immutable, and shared by all the pulls that need the same bytes at the same time.
struct Changes {
  std::vector<uint32_t> indices;
  CatchUp plan;
  std::unique_ptr<std::byte[]> payload;
  size_t bytes;
};

// The Changes that are still being sent. Its owner's lock guards it.
class SharedChanges {
 public:
  // Ones for this plan. If there are none, fill(payload) writes new ones.
  template <class Fill>
  std::shared_ptr<const Changes> get(const std::vector<uint32_t>& indices, const CatchUp& plan,
                                     size_t bytes, Fill fill) {
    std::erase_if(alive_, [](const auto& each) { return each.expired(); });
    for (const auto& each : alive_) {
      auto other = each.lock();
      if (other && other->indices == indices && other->plan == plan) return other;
    }
    auto payload = std::make_unique_for_overwrite<std::byte[]>(bytes);
    fill(payload.get());
    auto made = std::make_shared<const Changes>(Changes{indices, plan, std::move(payload), bytes});
    alive_.push_back(made);
    return made;
  }

 private:
  std::vector<std::weak_ptr<const Changes>> alive_;
};

// These tensors, in a region that has the whole layout.
inline Views views_in(const Region& region, const std::shared_ptr<const Layout>& layout,
                      const std::vector<uint32_t>& indices) {
  Views views{layout, indices, {}};
  for (uint32_t index : indices) views.data.push_back(region.data() + (*layout)[index].offset);
  return views;
}

inline void check_model(const Views& views, const Layout& layout) {
  if (!views.layout->matches(layout)) throw std::invalid_argument("tensors of another model");
}

}  // namespace gradpool
