// All-reduce, broadcast, all-gather and all-to-all. Each opens with a round among all ranks that
// carries the call's signature, a hash of its arguments. If the signatures differ, every rank
// returns nullopt or false with nothing written, and the Exchange can be used again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "collective/exchange.h"
#include "collective/reduction.h"
#include "store/views.h"

namespace gradpool {

// What every collective needs.
struct Call {
  Exchange& exchange;
  Network& network;
  uint64_t signature;
};

// Whether every rank sent the same signature in the last round.
inline bool agreed(const Call& call) {
  return std::ranges::all_of(call.exchange.world(), [&](uint32_t rank) {
    return call.exchange.from(rank).header.signature == call.signature;
  });
}

struct ReduceOptions {
  Op op = Op::kMean;
  double weight = 1;
  bool hierarchical = false;  // reduce within each host first, so that less crosses the network
  bool check = false;         // for non-finite values, as scan() does
};

// What a reduction found out. It is the same on every rank.
struct Reduced {
  std::vector<double> weights;                           // by rank
  std::vector<uint32_t> indices;                         // of the tensors written
  std::optional<std::pair<uint32_t, uint32_t>> refused;  // the first (rank, tensor) not finite
};

// Reduces every rank's `source` into every rank's `target`. `source` may lack tensors; `target` has
// them all. A tensor's source and target are either the same memory or do not overlap.
//
// A caller that repeats a reduction may pass `kept`, where the plan stays for the next call.
std::optional<Reduced> reduce(const Call& call, const Views& source, const Views& target,
                              const ReduceOptions& options,
                              std::optional<Reduction>* kept = nullptr);

// Copies the root's tensors over every other rank's. `tensors` must be the whole layout.
bool broadcast(const Call& call, const Views& tensors, uint32_t root);

// Returns every rank's message. They may differ in length; with none, this is a barrier. Throws
// std::length_error for one that is longer than `limit`.
std::optional<std::vector<std::string>> all_gather(const Call& call, Bytes message, size_t limit);

// Sends outgoing[r] to each rank r, and fills incoming[r] with what r sent. If all ranks give a
// single outgoing buffer, each one's goes to every rank. The caller sees to it that both ends of a
// pair give the same length.
bool all_to_all(const Call& call, std::span<const Bytes> outgoing,
                std::span<const std::span<std::byte>> incoming);

}  // namespace gradpool
