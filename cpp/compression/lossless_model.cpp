#include "compression/lossless_model.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "compression/formats.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

// Calls `body` with an unsigned integer as large as a dtype's elements.
template <class Body>
auto with_word(DType dtype, Body body) {
  if (item_size(dtype) == 1) return body(uint8_t{});
  if (item_size(dtype) == 2) return body(uint16_t{});
  return item_size(dtype) == 4 ? body(uint32_t{}) : body(uint64_t{});
}

// One move: `copy` takes the `exact` values, and the elements that keep their bits grow older.
template <class Word>
void take_values(const std::byte* __restrict exact, std::byte* __restrict copy,
                 uint8_t* __restrict ages, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const Word value = read_element<Word>(exact, i);
    const uint8_t older = std::min<uint8_t>(ages[i], UINT8_MAX - 1) + 1;
    ages[i] = value == read_element<Word>(copy, i) ? older : 0;
    write_element(copy, i, value);
  }
}

// Calls body(position, elements skipped since the last) for each element younger than `moves`.
template <class Body>
void for_changed(const uint8_t* ages, size_t count, uint8_t moves, Body body) {
  size_t next = 0;
  for (size_t begin = 0; begin < count; begin += kChunk) {
    const size_t size = std::min(kChunk, count - begin);
    std::byte flags[kChunk + sizeof(uint64_t)];
    for (size_t i = 0; i < size; ++i) flags[i] = static_cast<std::byte>(ages[begin + i] < moves);
    std::fill_n(flags + size, sizeof(uint64_t), std::byte{});
    for (size_t i = 0; i < size; i += sizeof(uint64_t)) {
      for (auto word = read_element<uint64_t>(flags + i, 0); word; word &= word - 1) {
        const size_t position = begin + i + std::countr_zero(word) / 8;
        body(position, position - next);
        next = position + 1;
      }
    }
  }
}

// The size of the changes in a tensor's last `moves`, or at least the tensor's if they are larger.
size_t measure(const Tensor& tensor, const uint8_t* ages, uint8_t moves) {
  const size_t changed =
      std::count_if(ages, ages + tensor.count, [=](auto a) { return a < moves; });
  size_t bytes = changed * (1 + item_size(tensor.dtype));
  if (bytes >= tensor.bytes) return bytes;
  for_changed(ages, tensor.count, moves,
              [&](size_t, size_t skipped) { bytes += (std::bit_width(skipped | 1) - 1) / 7; });
  return bytes;
}

template <class Word>
void encode(const std::byte* values, const uint8_t* ages, size_t count, uint8_t moves,
            std::byte* to) {
  for_changed(ages, count, moves, [&](size_t position, size_t skipped) {
    for (; skipped >= 0x80; skipped >>= 7) *to++ = static_cast<std::byte>(skipped | 0x80);
    *to++ = static_cast<std::byte>(skipped);
    write_element(to, 0, read_element<Word>(values, position));
    to += sizeof(Word);
  });
}

// Returns false if a change is cut short or lies outside the tensor.
template <class Word>
bool decode(const std::byte* from, const std::byte* end, std::byte* values, size_t count) {
  for (size_t next = 0; from != end; from += sizeof(Word)) {
    uint64_t skipped = 0, byte = 0x80;
    for (int shift = 0; byte & 0x80; shift += 7) {
      if (from == end || shift > 56) return false;
      byte = static_cast<uint64_t>(*from++);
      skipped |= (byte & 0x7f) << shift;
    }
    if (skipped >= count - next || static_cast<size_t>(end - from) < sizeof(Word)) return false;
    write_element(values, next + skipped, read_element<Word>(from, 0));
    next += skipped + 1;
  }
  return true;
}

// Sums body(position, its part's offset) over the pool, for the parts of a plan that are not empty.
template <class Body>
double for_parts(const Views& views, const CatchUp& plan, Body body) {
  std::vector<size_t> offsets(views.size());
  std::exclusive_scan(plan.sizes.begin(), plan.sizes.end(), offsets.begin(), size_t{0});
  Work work(views.size());
  for (size_t i = 0; i < views.size(); ++i) work.add(plan.sizes[i] > 0, views.tensor(i).bytes);
  return work.run([&](size_t i, size_t, size_t) { return body(i, offsets[i]); });
}

}  // namespace

LosslessModel::LosslessModel(std::shared_ptr<const Layout> layout, uint64_t history)
    : layout_(std::move(layout)), history_(history) {
  if (history == 0) throw std::invalid_argument("a history of 0");
  size_t offset = 0;
  for (uint32_t index : layout_->all()) {
    entries_.push_back({.offset = offset});
    offset += (*layout_)[index].count;
  }
  values_ = Region::allocate(layout_->bytes());
  ages_ = Region::allocate(offset);
}

std::shared_ptr<const Changes> LosslessModel::pull(const Views& exact, uint64_t version,
                                                   const Progress& held) {
  check_model(exact, *layout_);
  if (held.history == history_ && held.moves.size() != exact.size()) {
    throw std::invalid_argument("a pull must say how far it is in each tensor");
  }
  std::lock_guard lock(mutex_);
  advance(exact, version);
  const CatchUp made = plan(exact, held);
  const size_t bytes = std::reduce(made.sizes.begin(), made.sizes.end());
  return replies_.get(exact.indices, made, bytes, [&](std::byte* payload) {
    for_parts(exact, made, [&](size_t i, size_t at) {
      const uint32_t index = exact.indices[i];
      const Tensor& tensor = exact.tensor(i);
      if (made.sent[i] == CatchUp::kWhole) {
        std::memcpy(payload + at, values_of(index), tensor.bytes);
      } else {
        with_word(tensor.dtype, [&]<class Word>(Word) {
          encode<Word>(values_of(index), ages_of(index), tensor.count, made.sent[i], payload + at);
        });
      }
      return 0.0;
    });
  });
}

// Makes a move of each tensor that differs from its copy.
void LosslessModel::advance(const Views& exact, uint64_t version) {
  std::vector<std::atomic<bool>> differs(exact.size());
  Work comparing(exact.size()), moving(exact.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    const Entry& entry = entries_[exact.indices[i]];
    differs[i] = entry.moves == 0;
    comparing.add(entry.moves && entry.version != version ? exact.tensor(i).bytes : 0, 2);
  }
  comparing.run([&](size_t i, size_t begin, size_t end) {
    const std::byte* const copy = values_of(exact.indices[i]);
    if (!differs[i] && std::memcmp(exact.data[i] + begin, copy + begin, end - begin)) {
      differs[i] = true;
    }
    return 0.0;
  });

  for (size_t i = 0; i < exact.size(); ++i) {
    moving.add(differs[i] ? exact.tensor(i).count : 0, 3 * item_size(exact.tensor(i).dtype));
  }
  moving.run([&](size_t i, size_t begin, size_t end) {
    const uint32_t index = exact.indices[i];
    with_word(exact.tensor(i).dtype, [&]<class Word>(Word) {
      const std::byte* const from = exact.data[i] + begin * sizeof(Word);
      std::byte* const to = values_of(index) + begin * sizeof(Word);
      if (entries_[index].moves) {
        take_values<Word>(from, to, ages_of(index) + begin, end - begin);
      } else {  // so that a frozen tensor's ages never take memory
        std::memcpy(to, from, (end - begin) * sizeof(Word));
      }
    });
    return 0.0;
  });
  for (size_t i = 0; i < exact.size(); ++i) {
    entries_[exact.indices[i]].moves += differs[i];
    entries_[exact.indices[i]].version = version;
  }
}

CatchUp LosslessModel::plan(const Views& exact, const Progress& held) const {
  CatchUp plan{{history_, {}}, {}};
  Work work(exact.size());
  for (size_t i = 0; i < exact.size(); ++i) {
    const uint64_t moves = entries_[exact.indices[i]].moves;
    const uint64_t has = held.history == history_ ? held.moves[i] : 0;
    const bool bridged = has > 0 && has <= moves && moves - has < CatchUp::kWhole;
    plan.reached.moves.push_back(moves);
    plan.sent.push_back(bridged ? moves - has : CatchUp::kWhole);
    plan.sizes.push_back(bridged ? 0 : exact.tensor(i).bytes);
    work.add(bridged && has < moves, 2 * exact.tensor(i).count);
  }
  work.run([&](size_t i, size_t, size_t) {
    const Tensor& tensor = exact.tensor(i);
    plan.sizes[i] =
        std::min(measure(tensor, ages_of(exact.indices[i]), plan.sent[i]), tensor.bytes);
    if (plan.sizes[i] == tensor.bytes) plan.sent[i] = CatchUp::kWhole;
    return 0.0;
  });
  return plan;
}

uint8_t* LosslessModel::ages_of(uint32_t index) const {
  return reinterpret_cast<uint8_t*>(ages_->data()) + entries_[index].offset;
}

LosslessReplica::LosslessReplica(std::shared_ptr<const Layout> layout)
    : layout_(std::move(layout)),
      values_(Region::allocate(layout_->bytes())),
      progress_{0, std::vector<uint64_t>(layout_->size())} {}

Progress LosslessReplica::progress(const std::vector<uint32_t>& indices) {
  std::lock_guard lock(mutex_);
  return progress_.select(indices);
}

size_t LosslessReplica::payload_bytes(const std::vector<uint32_t>& indices,
                                      const CatchUp& plan) const {
  for (size_t count : {plan.sent.size(), plan.sizes.size(), plan.reached.moves.size()}) {
    if (count != indices.size()) throw std::invalid_argument("changes for other tensors");
  }
  for (size_t i = 0; i < indices.size(); ++i) {
    const size_t whole = (*layout_)[indices[i]].bytes;
    if (plan.sent[i] == CatchUp::kWhole ? plan.sizes[i] != whole : plan.sizes[i] > whole) {
      throw std::invalid_argument("changes of a size that does not fit their tensor");
    }
  }
  return std::reduce(plan.sizes.begin(), plan.sizes.end());
}

bool LosslessReplica::apply(const CatchUp& plan, const std::byte* payload, const Views& target) {
  check_model(target, *layout_);
  payload_bytes(target.indices, plan);
  const Views values = views_in(*values_, layout_, target.indices);
  std::lock_guard lock(mutex_);
  for (size_t i = 0; i < target.size(); ++i) {
    const uint64_t reached = plan.reached.moves[i];
    const uint64_t has =
        plan.reached.history == progress_.history ? progress_.moves[target.indices[i]] : 0;
    const bool covered = has > 0 && has <= reached && reached - has <= plan.sent[i];
    if (plan.sent[i] != CatchUp::kWhole && !covered) return false;
  }

  for (uint32_t index : target.indices) progress_.moves[index] = 0;  // in case of a failure
  const double malformed = for_parts(target, plan, [&](size_t i, size_t at) {
    if (plan.sent[i] == CatchUp::kWhole) {
      std::memcpy(values.data[i], payload + at, plan.sizes[i]);
      return 0.0;
    }
    return with_word(target.tensor(i).dtype, [&]<class Word>(Word) {
      const std::byte* const from = payload + at;
      return decode<Word>(from, from + plan.sizes[i], values.data[i], target.tensor(i).count) ? 0.0
                                                                                              : 1.0;
    });
  });
  if (malformed > 0)
    throw std::invalid_argument("a change that is cut short or outside its tensor");
  progress_.update(target.indices, plan.reached);
  scan(values, &target, false);
  return true;
}

}  // namespace gradpool
