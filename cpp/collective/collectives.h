// The collectives. Each opens with a round among all ranks that carries the call's signature. If
// the signatures differ, every rank returns empty-handed with nothing written, and stays in step.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "collective/exchange.h"
#include "collective/reduction.h"
#include "store/views.h"

namespace gradpool {

struct Call {
  Exchange& exchange;
  Network& network;
  uint64_t signature;
};

struct ReduceOptions {
  Op op = Op::kMean;
  double weight = 1;
  bool hierarchical = false;
  bool check = false;  // for non-finite values, as scan() does
};

struct Reduced {
  std::vector<double> weights;                           // by rank
  std::vector<uint32_t> indices;                         // of the tensors written
  std::optional<std::pair<uint32_t, uint32_t>> refused;  // the lowest rank, and its first tensor
};

// `source` holds any of a layout's tensors and `target` all of them, each either in the same
// memory or apart.
std::optional<Reduced> reduce(const Call& call, const Views& source, const Views& target,
                              const ReduceOptions& options);

// `tensors` holds all of a layout's. The root only reads them.
bool broadcast(const Call& call, const Views& tensors, uint32_t root);

// Every rank's message. They may differ in length; with none, this is a barrier. Throws
// std::length_error for one that is longer than `limit`.
std::optional<std::vector<std::string>> all_gather(const Call& call, Bytes message, size_t limit);

}  // namespace gradpool
