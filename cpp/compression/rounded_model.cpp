#include "compression/rounded_model.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>
#include <utility>

#include "kernels/float_mode.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

constexpr size_t kMostMoves = 7;    // that are kept of a tensor; eight of int4 outweigh float32
constexpr size_t kMostNotes = 256;  // of rounds that no pull has followed yet
constexpr float kLargestChange = 0x1p126f;

// How many moves of a tensor are together smaller than the tensor. Buffers are never rounded.
uint8_t room_for(const Tensor& tensor, const IntegerEncoding& encoding) {
  if (tensor.buffer || tensor.count == 0) return 0;
  return std::min((tensor.bytes - 1) / encoding.bytes(tensor.count), kMostMoves);
}

// Adds a chunk of an encoded move to `values`, which stay finite. S is the dtype's wide type.
template <class S>
void add_move(const IntegerEncoding& encoding, DType dtype, const std::byte* move,
              std::byte* values, size_t count) {
  float changes[kChunk];
  S sums[kChunk];
  encoding.decode(move, count, changes);
  add_terms(dtype, {{values}}, sums, true, count);
  const S most = is_half(dtype) ? largest_for(dtype) : std::numeric_limits<S>::max();
  for (size_t i = 0; i < count; ++i)
    sums[i] = std::min(std::max(sums[i] + changes[i], -most), most);
  add_terms(dtype, {{sums, 1, true}}, values, false, count);
}

// Encodes a chunk of the move from `values` towards `exact`, and adds it to `values`. Returns false
// if a difference is not finite, or too large to encode.
template <class S>
bool make_move(const IntegerEncoding& encoding, DType dtype, const std::byte* exact,
               std::byte* values, std::byte* move, size_t count) {
  S differences[kChunk];
  float changes[kChunk];
  add_terms(dtype, {{exact, 1}, {values, -1}}, differences, true, count);
  int unfit = 0;
  for (size_t i = 0; i < count; ++i) unfit |= !(std::abs(differences[i]) <= kLargestChange);
  if (unfit) return false;
  std::copy_n(differences, count, changes);
  encoding.encode(changes, count, move);
  add_move<S>(encoding, dtype, move, values, count);
  return true;
}

size_t part_bytes(const Tensor& tensor, const IntegerEncoding& encoding, uint8_t sent) {
  return sent == CatchUp::kWhole ? tensor.bytes : sent * encoding.bytes(tensor.count);
}

}  // namespace

RoundedModel::RoundedModel(std::shared_ptr<const Layout> layout, IntegerEncoding encoding,
                           uint64_t history)
    : layout_(std::move(layout)), encoding_(encoding), history_(history) {
  if (history == 0) throw std::invalid_argument("a history of 0");
  size_t offset = 0;
  for (uint32_t index : layout_->all()) {
    const Tensor& tensor = (*layout_)[index];
    const uint8_t room = room_for(tensor, encoding_);
    entries_.push_back({.offset = offset, .room = room, .due = kMostMoves + 1});
    offset += room * encoding_.bytes(tensor.count);
  }
  values_ = Region::allocate(layout_->bytes());
  moves_ = Region::allocate(offset);
}

void RoundedModel::note_round(uint64_t version, const std::vector<uint32_t>& indices) {
  std::vector<bool> held(layout_->size());
  for (uint32_t index : indices) held.at(index) = true;
  std::lock_guard lock(notes_mutex_);
  notes_.emplace(version, std::move(held));
  if (notes_.size() > kMostNotes) notes_.erase(notes_.begin());
}

std::shared_ptr<const Changes> RoundedModel::pull(const Views& exact, uint64_t version,
                                                  const Progress& held) {
  check_model(exact, *layout_);
  if (held.history == history_ && held.moves.size() != exact.size()) {
    throw std::invalid_argument("a pull must say how far it is in each tensor");
  }
  const DefaultFloatMode float_mode;
  std::lock_guard lock(mutex_);
  if (version < version_) return nullptr;
  if (version > version_) count_rounds(version);
  advance(exact);
  return reply(exact.indices, held);
}

// Adds the rounds up to `version` to each tensor's due moves.
void RoundedModel::count_rounds(uint64_t version) {
  std::lock_guard lock(notes_mutex_);
  const auto first = notes_.upper_bound(version_), last = notes_.upper_bound(version);
  for (uint32_t index : layout_->all()) {
    const uint64_t without =
        std::count_if(first, last, [&](const auto& note) { return !note.second[index]; });
    const uint64_t rounds = std::min<uint64_t>(version - version_ - without, kMostMoves + 1);
    entries_[index].due = std::min<uint64_t>(entries_[index].due + rounds, kMostMoves + 1);
  }
  notes_.erase(notes_.begin(), last);
  version_ = version;
}

// Makes the moves that are due. Where there are more than could be sent, or one cannot be encoded,
// the tensor takes its exact value instead, and every client will be sent it whole.
void RoundedModel::advance(const Views& exact) {
  std::vector<uint8_t> due(exact.size());
  std::vector<std::atomic<bool>> afresh(exact.size());
  std::vector<uint32_t> copied;
  Work work(exact.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    const Entry& entry = entries_[exact.indices[i]];
    afresh[i] = entry.due > entry.room;
    due[i] = afresh[i] ? 0 : entry.due;
    work.add(due[i] ? exact.tensor(i).count : 0, 4 * item_size(exact.tensor(i).dtype));
  }
  // From here on, an allocation that fails must leave the tensors to start afresh.
  for (uint32_t index : exact.indices) {
    if (entries_[index].due) entries_[index].due = kMostMoves + 1;
  }
  work.run([&](size_t i, size_t begin, size_t end) {
    const uint32_t index = exact.indices[i];
    const Tensor& tensor = exact.tensor(i);
    const auto make = tensor.dtype == DType::kFloat64 ? make_move<double> : make_move<float>;
    for (; begin < end; begin += kChunk) {
      const size_t at = begin * item_size(tensor.dtype);
      for (uint64_t k = 1; k <= due[i]; ++k) {
        if (!make(encoding_, tensor.dtype, exact.data[i] + at, values_->data() + tensor.offset + at,
                  move(index, entries_[index].moves + k) + encoding_.bytes(begin),
                  std::min(kChunk, end - begin))) {
          afresh[i] = true;
        }
      }
    }
    return 0.0;
  });
  for (size_t i = 0; i < exact.size(); ++i) {
    if (afresh[i]) copied.push_back(exact.indices[i]);
  }
  const Views target = views_in(*values_, layout_, copied);
  scan(exact.select(copied), &target, false);

  for (size_t i = 0; i < exact.size(); ++i) {
    Entry& entry = entries_[exact.indices[i]];
    entry.moves += afresh[i] ? 1 : due[i];
    entry.kept = afresh[i] ? 0 : std::min<size_t>(entry.kept + due[i], entry.room);
    entry.due = 0;
  }
}

std::shared_ptr<const Changes> RoundedModel::reply(const std::vector<uint32_t>& indices,
                                                   const Progress& held) {
  CatchUp plan{{history_, {}}, {}};
  size_t bytes = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Entry& entry = entries_[indices[i]];
    const uint64_t has = held.history == history_ ? held.moves[i] : 0;
    const bool bridged = has <= entry.moves && entry.moves - has <= entry.kept;
    plan.reached.moves.push_back(entry.moves);
    plan.sent.push_back(bridged ? entry.moves - has : CatchUp::kWhole);
    bytes += part_bytes((*layout_)[indices[i]], encoding_, plan.sent.back());
  }

  return replies_.get(indices, plan, bytes, [&](std::byte* to) {
    for (size_t i = 0; i < indices.size(); ++i) {
      const Tensor& tensor = (*layout_)[indices[i]];
      if (plan.sent[i] == CatchUp::kWhole) {
        to = std::copy_n(values_->data() + tensor.offset, tensor.bytes, to);
        continue;
      }
      for (uint64_t number = held.moves[i] + 1; number <= plan.reached.moves[i]; ++number) {
        to = std::copy_n(move(indices[i], number), encoding_.bytes(tensor.count), to);
      }
    }
  });
}

// Where a tensor's move with this number is kept.
std::byte* RoundedModel::move(uint32_t index, uint64_t number) const {
  const Entry& entry = entries_[index];
  return moves_->data() + entry.offset +
         number % entry.room * encoding_.bytes((*layout_)[index].count);
}

RoundedReplica::RoundedReplica(std::shared_ptr<const Layout> layout, IntegerEncoding encoding)
    : layout_(std::move(layout)),
      encoding_(encoding),
      values_(Region::allocate(layout_->bytes())),
      progress_{0, std::vector<uint64_t>(layout_->size())} {}

Progress RoundedReplica::progress(const std::vector<uint32_t>& indices) {
  std::lock_guard lock(mutex_);
  return progress_.select(indices);
}

size_t RoundedReplica::payload_bytes(const std::vector<uint32_t>& indices,
                                     const CatchUp& plan) const {
  if (plan.sent.size() != indices.size() || plan.reached.moves.size() != indices.size()) {
    throw std::invalid_argument("changes for other tensors than were pulled");
  }
  size_t bytes = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const Tensor& tensor = (*layout_)[indices[i]];
    if (plan.sent[i] != CatchUp::kWhole && plan.sent[i] > room_for(tensor, encoding_)) {
      throw std::invalid_argument("more changes than a tensor can have");
    }
    bytes += part_bytes(tensor, encoding_, plan.sent[i]);
  }
  return bytes;
}

bool RoundedReplica::apply(const CatchUp& plan, const std::byte* payload, const Views& target) {
  check_model(target, *layout_);
  payload_bytes(target.indices, plan);
  const DefaultFloatMode float_mode;
  std::lock_guard lock(mutex_);
  const bool same_history = plan.reached.history == progress_.history;
  std::vector<const std::byte*> parts;
  Work work(target.size());
  for (size_t i = 0; i < target.size(); ++i) {
    const uint64_t has = same_history ? progress_.moves[target.indices[i]] : 0;
    if (plan.sent[i] != CatchUp::kWhole &&
        (has == 0 || has + plan.sent[i] != plan.reached.moves[i]))
      return false;
    parts.push_back(payload);
    payload += part_bytes(target.tensor(i), encoding_, plan.sent[i]);
    work.add(plan.sent[i] ? target.tensor(i).count : 0, 3 * item_size(target.tensor(i).dtype));
  }

  work.run([&](size_t i, size_t begin, size_t end) {
    const Tensor& tensor = target.tensor(i);
    const size_t size = item_size(tensor.dtype);
    std::byte* const values = values_->data() + tensor.offset;
    if (plan.sent[i] == CatchUp::kWhole) {
      std::copy(parts[i] + begin * size, parts[i] + end * size, values + begin * size);
      return 0.0;
    }
    const auto add = tensor.dtype == DType::kFloat64 ? add_move<double> : add_move<float>;
    for (; begin < end; begin += kChunk) {
      for (size_t k = 0; k < plan.sent[i]; ++k) {
        add(encoding_, tensor.dtype,
            parts[i] + k * encoding_.bytes(tensor.count) + encoding_.bytes(begin),
            values + begin * size, std::min(kChunk, end - begin));
      }
    }
    return 0.0;
  });
  progress_.update(target.indices, plan.reached);
  scan(views_in(*values_, layout_, target.indices), &target, false);
  return true;
}

}  // namespace gradpool
