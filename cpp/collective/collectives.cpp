// A large reduction or broadcast is cut into chunks, and each chunk into one slice for each rank,
// the slice's owner. In one round an owner receives its slice. It reduces that, and shares the
// result in the next round, which also brings its slice of the next chunk. So a chunk is still in
// the cache when its result comes back, and no rank sends more than twice the tensors' size.
//
// On one host each pass both reads the source and writes the target, since a core does the two
// together in little more than the time of either.
#include "collective/collectives.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/dispatch.h"

namespace gradpool {
namespace {

// A small collective skips the owners: each rank sends everything to everyone in one round. That is
// faster than two rounds while a rank sends no more than this.
constexpr size_t kOneHopBytes = 64 << 10;

bool fits_one_hop(const Exchange& exchange, const Layout& layout) {
  const size_t peers = exchange.world().size() - 1;
  if (peers == 0) return true;
  const size_t most = std::max(kOneHopBytes / peers, exchange.long_links().one_hop_bytes);
  return layout.bytes() <= std::min(most, exchange.slot_bytes());
}

// Copies a slice with the kernel that scan.h explains, in place of memcpy.
void copy(const std::byte* source, std::byte* target, size_t bytes, bool stream = false) {
  kernels().scan(DType::kUInt8, Check::kNothing, source, target, bytes, stream);
}

// The slices of a layout, none larger than `slice_bytes`.
class Slices {
 public:
  Slices(const Layout& layout, size_t owners, size_t slice_bytes)
      : whole_{0, layout.bytes()}, owners_(owners) {
    const size_t chunk = owners * slice_bytes;
    chunks_ = (layout.bytes() + chunk - 1) / chunk;
  }

  size_t chunks() const { return chunks_; }

  // Empty past the last chunk or owner.
  Range of(size_t chunk, size_t owner) const {
    if (chunk >= chunks_ || owner >= owners_) return {};
    return whole_.part(chunk * owners_ + owner, chunks_ * owners_);
  }

 private:
  Range whole_;
  size_t owners_, chunks_;
};

// This rank's input tensors. Copies ranges of them for sending, doing the finite check as it
// copies.
class Source {
 public:
  Source(const Views& views, bool check)
      : layout_(*views.layout), data_(layout_.size()), empty_(views.size() == 0), check_(check) {
    for (size_t i = 0; i < views.size(); ++i) data_[views.indices[i]] = views.data[i];
  }

  // Null if the tensor is not held.
  const std::byte* at(const Piece& piece) const {
    return data_[piece.index] ? data_[piece.index] + piece.start : nullptr;
  }

  // The first tensor to have failed the check so far.
  uint32_t refused() const { return refused_; }

  // Checks a range that is not copied.
  void inspect(Range range) {
    if (check_) pack(range, nullptr);
  }

  void inspect(const Piece& piece) {
    if (check_) scan(piece, nullptr);
  }

  // Copies a range into a slot, and returns the bytes to send.
  Bytes pack(Range range, std::byte* slot) {
    if (empty_) return {};
    for_pieces(layout_, range,
               [&](const Piece& piece) { scan(piece, slot ? slot + piece.at : nullptr); });
    return slot ? Bytes(slot, range.size()) : Bytes();
  }

  // Copies a piece that is held into a slot, and what the slot had to `target`.
  void relay(const Piece& piece, std::byte* slot, std::byte* target, bool stream) {
    const DType dtype = layout_[piece.index].dtype;
    if (!kernels().relay(dtype, level(piece), at(piece), slot, target, piece.bytes, stream)) {
      refused_ = std::min(refused_, piece.index);
    }
  }

  // Makes a range the next round's part for a peer. Over a socket, a range that lies within one
  // tensor is sent without a copy.
  void send(Exchange& exchange, uint32_t peer, Range range) {
    if (!exchange.mapped(peer) && range.size() > 0) {
      const uint32_t index = tensor_at(layout_, range.begin);
      const Tensor& tensor = layout_[index];
      if (data_[index] && range.end <= tensor.offset + tensor.bytes) {
        inspect(range);
        return exchange.send(peer, {data_[index] + (range.begin - tensor.offset), range.size()});
      }
    }
    exchange.send(peer, pack(range, exchange.slot(peer)));
  }

 private:
  Check level(const Piece& piece) const {
    return check_ ? check_for(layout_[piece.index]) : Check::kNothing;
  }

  void scan(const Piece& piece, std::byte* to) {
    const DType dtype = layout_[piece.index].dtype;
    if (at(piece) && !kernels().scan(dtype, level(piece), at(piece), to, piece.bytes, false)) {
      refused_ = std::min(refused_, piece.index);
    }
  }

  const Layout& layout_;
  std::vector<const std::byte*> data_;
  bool empty_, check_;
  uint32_t refused_ = Header::kNoTensor;
};

// One call of reduce(), on one rank.
class Reducer {
 public:
  Reducer(const Call& call, const Views& source, const Views& target, const ReduceOptions& options,
          std::optional<Reduction>& reduction)
      : call_(call),
        exchange_(call.exchange),
        rank_(exchange_.rank()),
        layout_(*target.layout),
        held_(source.indices),
        source_(source, options.check),
        target_(target),
        options_(options),
        tiered_(options.hierarchical && exchange_.hosts().size() > 1 &&
                exchange_.hosts().size() < exchange_.world().size()),
        one_hop_(!tiered_ && fits_one_hop(exchange_, layout_)),
        team_(tiered_ ? exchange_.hosts()[exchange_.host_of(rank_)] : exchange_.world()),
        place_(std::ranges::find(team_, rank_) - team_.begin()),
        // Each owner needs a counterpart on every other host. Slots are sized for a host's team.
        slices_(
            layout_,
            tiered_ ? std::ranges::min(exchange_.hosts(), {}, &Team::size).size() : team_.size(),
            tiered_ ? exchange_.slot_bytes() : exchange_.part_bytes(team_)),
        reduction_(reduction),
        inputs_(exchange_.world().size()) {}

  std::optional<Reduced> run() {
    // The opening round carries the first chunk too. That is wasted only if some rank turns out to
    // hold just part of the tensors.
    const bool eager = !tiered_ && !holds_some(held_.size());
    if (eager) offer(0);
    round(exchange_.world());
    if (!agreed(call_)) return std::nullopt;

    Reduced result;
    result.weights.reserve(exchange_.world().size());
    bool partial = false, whole = true;
    for (uint32_t rank : exchange_.world()) {
      const Header& header = exchange_.from(rank).header;
      result.weights.push_back(header.weight);
      partial |= holds_some(header.count);
      whole &= header.count == layout_.size();
    }
    if (!(whole && reduction_ && reduction_->fits(layout_, options_.op, result.weights))) {
      reduction_.emplace(target_.layout, options_.op, rank_inputs(partial));
    }
    if (partial || tiered_) {
      offer(0);
      round(team_);
    }
    result.indices = reduction_->indices();

    if (one_hop_) {
      reduce_whole();
    } else {
      reduce_in_chunks();
    }
    if (options_.check) result.refused = first_refused();
    return result;
  }

 private:
  // Whether a rank with this many tensors has some, but not all.
  bool holds_some(size_t count) const { return count != 0 && count != layout_.size(); }
  std::byte* target(const Piece& piece) const { return target_.data[piece.index] + piece.start; }

  // Whether results go to and from a peer through Exchange::answer_to. Both of the pair agree.
  bool answered(uint32_t peer) const { return !tiered_ && exchange_.mapped(peer); }

  // Writing past the cache pays where the target's lines have not just been read.
  bool streams(const Piece& piece) const {
    return worth_streaming(layout_.bytes()) && long_enough_to_stream(piece.bytes) &&
           source_.at(piece) != target(piece);
  }

  void round(const Team& team) {
    const Header header{.signature = call_.signature,
                        .weight = options_.weight,
                        .count = held_.size(),
                        .refused = source_.refused()};
    exchange_.round(team, header, call_.network);
  }

  // for_pieces, over the tensors that have a result.
  template <class Body>
  void for_produced(Range range, Body&& body) const {
    for_pieces(layout_, range, [&](const Piece& piece) {
      if (reduction_->produces(piece.index)) body(piece);
    });
  }

  // Each rank's weight and tensors, after the opening round. If some rank holds only part of the
  // tensors, finding out which takes more rounds.
  std::vector<RankInput> rank_inputs(bool partial) {
    std::vector<RankInput> ranks;
    for (uint32_t rank : exchange_.world()) {
      const Header& header = exchange_.from(rank).header;
      ranks.push_back({header.weight, header.count ? layout_.all() : std::vector<uint32_t>()});
    }
    if (!partial) return ranks;
    std::vector<uint8_t> bits((layout_.size() + 7) / 8);
    for (uint32_t index : held_) bits[index / 8] |= 1 << index % 8;
    const auto all = all_gather(call_, std::as_bytes(std::span(bits)), bits.size()).value();
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      std::erase_if(ranks[rank].indices,
                    [&](uint32_t index) { return !(all[rank].at(index / 8) >> index % 8 & 1); });
    }
    return ranks;
  }

  // Makes this rank's values of a chunk the next round's parts.
  void offer(size_t chunk) {
    if (one_hop_) {
      const Range whole{0, layout_.bytes()};
      if (team_.size() == 1) return source_.inspect(whole);
      return exchange_.share(source_.pack(whole, exchange_.slot(rank_)));
    }
    for (size_t owner = 0; owner < team_.size(); ++owner) {
      if (owner != place_) source_.send(exchange_, team_[owner], slices_.of(chunk, owner));
    }
  }

  // Points the inputs at each team member's values of a piece.
  void find_inputs(const Piece& piece, const std::byte* Exchange::Message::* part) {
    for (uint32_t rank : team_) {
      inputs_[rank] = rank == rank_ ? source_.at(piece) : exchange_.from(rank).*part + piece.at;
    }
  }

  void reduce_whole() {
    const bool own_mean = team_.size() == 1 && options_.op == Op::kMean;
    for_produced({0, layout_.bytes()}, [&](const Piece& piece) {
      if (own_mean && source_.at(piece) == target(piece)) return;
      find_inputs(piece, &Exchange::Message::shared);
      void* const outputs[] = {target(piece)};
      reduction_->apply(Reduction::Stage::kWhole, piece, inputs_, outputs);
    });
  }

  void reduce_in_chunks() {
    offer(1);
    for (size_t chunk = 0; chunk < slices_.chunks(); ++chunk) {
      const Range own = slices_.of(chunk, place_);
      if (!tiered_) {
        reduce_slice(own);
      } else if (own.size() > 0) {
        reduce_slice_across_hosts(own);
      }
      exchange_.share({exchange_.slot(rank_), own.size()});
      round(team_);
      for (size_t owner = 0; owner < team_.size(); ++owner) {
        if (owner == place_) continue;
        const uint32_t peer = team_[owner];
        const Range done = slices_.of(chunk, owner), next = slices_.of(chunk + 2, owner);
        if (answered(peer)) {
          relay(peer, done, next);
        } else {
          deliver(done, exchange_.from(peer).shared);
          source_.send(exchange_, peer, next);
        }
      }
    }
  }

  // Delivers a mapped peer's answer, and makes `next` the part that takes its place in the slot.
  void relay(uint32_t peer, Range done, Range next) {
    std::byte* const slot = exchange_.slot(peer);
    const auto in_two_passes = [&](size_t at, size_t bytes) {
      deliver(done.within(at, bytes), slot + at);
      source_.pack(next.within(at, bytes), slot + at);
    };
    const size_t both = std::min(done.size(), next.size());
    for (size_t at = 0; at < both;) {
      Piece out = piece_from(layout_, done.begin + at), in = piece_from(layout_, next.begin + at);
      const size_t bytes = std::min({out.bytes, in.bytes, both - at});
      const size_t aligned = bytes - bytes % kAlignment;
      if (aligned > 0 && reduction_->produces(out.index) && source_.at(in)) {
        out.bytes = in.bytes = aligned;
        source_.relay(in, slot + at, target(out), streams(out));
        at += aligned;
      } else {
        in_two_passes(at, padded(bytes));
        at += padded(bytes);
      }
    }
    in_two_passes(both, exchange_.slot_bytes());
    exchange_.send(peer, {slot, held_.empty() ? 0 : next.size()});
  }

  // Reduces this rank's slice. The result goes to the target, to the mapped peers' answers, and to
  // this rank's slot if there are other peers.
  void reduce_slice(Range slice) {
    results_.clear();
    for (uint32_t peer : team_) {
      if (peer != rank_ && answered(peer)) results_.push_back(exchange_.answer_to(peer));
    }
    if (results_.size() + 1 < team_.size()) results_.push_back(exchange_.slot(rank_));
    for_pieces(layout_, slice, [&](const Piece& piece) {
      if (!reduction_->produces(piece.index)) return source_.inspect(piece);
      // A finite result vouches for the values that have a weight in it. Others need a look, and so
      // do those that it is about to overwrite.
      const bool looks_first = options_.weight == 0 || source_.at(piece) == target(piece);
      if (looks_first) source_.inspect(piece);
      find_inputs(piece, &Exchange::Message::part);
      outputs_.clear();
      for (std::byte* result : results_) outputs_.push_back(result + piece.at);
      outputs_.push_back(target(piece));
      const bool finite =
          reduction_->apply(Reduction::Stage::kWhole, piece, inputs_, outputs_, streams(piece));
      if (!finite && !looks_first) source_.inspect(piece);
    });
  }

  // reduce_slice for a hierarchical reduction. Sums the slice over this host's ranks, and then
  // all-reduces that sum among the slice's owners on every host, each of which takes a part of it.
  void reduce_slice_across_hosts(Range slice) {
    source_.inspect(slice);
    std::byte* const sums = exchange_.scratch();
    std::byte* const results = exchange_.slot(rank_);
    const size_t origin = widened(layout_, slice.begin);
    const auto sum_at = [&](size_t offset) { return sums + (widened(layout_, offset) - origin); };

    Team owners;
    for (const Team& host : exchange_.hosts()) owners.push_back(host[place_]);
    const size_t hosts = owners.size();

    std::ranges::fill(inputs_, nullptr);
    for (size_t host = 0; host < hosts; ++host) {
      const Range part = slice.part(host, hosts);
      for_produced(part, [&](Piece piece) {
        void* const outputs[] = {sum_at(part.begin + piece.at)};
        piece.at += part.begin - slice.begin;
        find_inputs(piece, &Exchange::Message::part);
        reduction_->apply(Reduction::Stage::kWithinHost, piece, inputs_, outputs);
      });
      if (owners[host] != rank_)
        exchange_.send(owners[host], {sum_at(part.begin), sum_at(part.end)});
    }
    round(owners);

    const Range own = slice.part(exchange_.host_of(rank_), hosts);
    std::byte* const own_results = results + (own.begin - slice.begin);
    for_produced(own, [&](const Piece& piece) {
      const std::byte* const sum = sum_at(own.begin + piece.at);
      const size_t at = sum - sum_at(own.begin);
      for (uint32_t rank : exchange_.world()) {
        const uint32_t owner = owners[exchange_.host_of(rank)];
        inputs_[rank] = owner == rank_ ? sum : exchange_.from(owner).part + at;
      }
      void* const outputs[] = {own_results + piece.at};
      reduction_->apply(Reduction::Stage::kAcrossHosts, piece, inputs_, outputs);
    });
    exchange_.share({own_results, own.size()});
    round(owners);

    for (size_t host = 0; host < hosts; ++host) {
      if (owners[host] == rank_) continue;
      const Range part = slice.part(host, hosts);
      copy(exchange_.from(owners[host]).shared, results + (part.begin - slice.begin), part.size());
    }
    deliver(slice, results);
  }

  // Copies results into the target.
  void deliver(Range range, const std::byte* results) const {
    for_produced(range, [&](const Piece& piece) {
      copy(results + piece.at, target(piece), piece.bytes, streams(piece));
    });
  }

  std::optional<std::pair<uint32_t, uint32_t>> first_refused() {
    if (tiered_) round(exchange_.world());  // otherwise the last round was among all
    for (uint32_t rank : exchange_.world()) {
      const uint64_t index = exchange_.from(rank).header.refused;
      if (index < layout_.size()) return std::pair(rank, static_cast<uint32_t>(index));
    }
    return std::nullopt;
  }

  const Call& call_;
  Exchange& exchange_;
  const uint32_t rank_;
  const Layout& layout_;
  const std::vector<uint32_t>& held_;
  Source source_;
  const Views& target_;
  const ReduceOptions options_;
  const bool tiered_;   // within each host, then across hosts
  const bool one_hop_;  // see kOneHopBytes
  const Team& team_;    // whose values this rank's slices are made from
  const size_t place_;  // of this rank in the team
  const Slices slices_;
  std::optional<Reduction>& reduction_;
  std::vector<const std::byte*> inputs_;  // by rank
  std::vector<std::byte*> results_;       // where peers will find this rank's slice
  std::vector<void*> outputs_;
};

void check_complete(const Views& views) {
  if (views.size() != views.layout->size()) throw std::invalid_argument("a tensor is missing");
}

}  // namespace

std::optional<Reduced> reduce(const Call& call, const Views& source, const Views& target,
                              const ReduceOptions& options, std::optional<Reduction>* kept) {
  if (source.layout != target.layout) throw std::invalid_argument("tensors of different models");
  check_complete(target);
  std::optional<Reduction> once;
  return Reducer(call, source, target, options, kept ? *kept : once).run();
}

bool broadcast(const Call& call, const Views& tensors, uint32_t root) {
  Exchange& exchange = call.exchange;
  const Team& world = exchange.world();
  const Layout& layout = *tensors.layout;
  const uint32_t rank = exchange.rank();
  check_complete(tensors);
  if (root >= world.size()) throw std::invalid_argument("no such root");
  if (world.size() == 1) return true;

  Source source(tensors, false);
  const auto round = [&] { exchange.round(world, {.signature = call.signature}, call.network); };
  const auto unpack = [&](Range range, const std::byte* values) {
    for_pieces(layout, range, [&](const Piece& piece) {
      copy(values + piece.at, tensors.data[piece.index] + piece.start, piece.bytes);
    });
  };

  if (fits_one_hop(exchange, layout)) {
    const Range whole{0, layout.bytes()};
    if (rank == root) exchange.share(source.pack(whole, exchange.slot(rank)));
    round();
    if (!agreed(call)) return false;
    if (rank != root) unpack(whole, exchange.from(root).shared);
    return true;
  }

  // The others own the slices and pass them on, so the root sends each byte once.
  const Slices slices(layout, world.size() - 1, exchange.part_bytes(world));
  const auto slice = [&](size_t chunk, uint32_t owner) {
    return slices.of(chunk, owner - (owner > root));
  };
  for (size_t chunk = 0; chunk <= slices.chunks(); ++chunk) {
    for (uint32_t owner : world) {
      if (rank == root && owner != root) source.send(exchange, owner, slice(chunk, owner));
    }
    round();
    if (chunk == 0 && !agreed(call)) return false;
    if (rank == root) continue;
    for (uint32_t owner : world) {
      if (chunk == 0 || owner == root || owner == rank) continue;
      unpack(slice(chunk - 1, owner), exchange.from(owner).shared);
    }
    const Range own = slice(chunk, rank);
    unpack(own, exchange.from(root).part);
    if (world.size() > 2 && own.size() > 0) {
      copy(exchange.from(root).part, exchange.slot(rank), own.size());
      exchange.share({exchange.slot(rank), own.size()}, root);
    }
  }
  return true;
}

std::optional<std::vector<std::string>> all_gather(const Call& call, Bytes message, size_t limit) {
  Exchange& exchange = call.exchange;
  const size_t step = exchange.part_bytes(exchange.world());
  std::vector<std::string> messages(exchange.world().size());
  for (size_t done = 0, longest = 1; done < longest; done += step) {
    const Bytes rest = message.subspan(std::min(done, message.size()));
    const Bytes part = rest.first(std::min(step, rest.size()));
    std::ranges::copy(part, exchange.slot(exchange.rank()));
    exchange.share({exchange.slot(exchange.rank()), part.size()});
    exchange.round(exchange.world(), {.signature = call.signature, .count = message.size()},
                   call.network);
    if (!agreed(call)) return std::nullopt;
    for (uint32_t rank : exchange.world()) {
      const size_t length = exchange.from(rank).header.count;
      if (length > limit) throw std::length_error("a rank's message is past the limit");
      longest = std::max(longest, length);
      if (length <= done) continue;
      const std::byte* bytes = rank == exchange.rank() ? part.data() : exchange.from(rank).shared;
      messages[rank].append(reinterpret_cast<const char*>(bytes), std::min(step, length - done));
    }
  }
  return messages;
}

}  // namespace gradpool
