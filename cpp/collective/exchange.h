// Rounds of messages among ranks: through shared memory with the peers whose mailbox is mapped
// here, and through the Network with the rest.
//
// In a round each member of a team sends every other a header, a part meant for it alone, and a
// part that all share, then waits for theirs.
//
// A mailbox is the shared memory in which a rank leaves its outgoing parts, in a slot for each
// rank. It has two sides, which rounds use in turn: a rank rewrites a side only after each peer has
// published the next round, and so is done with it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/spinner.h"
#include "store/region.h"

namespace gradpool {

using Bytes = std::span<const std::byte>;

// The ranks of a round, this one included. It holds either all of the mapped peers or none.
using Team = std::vector<uint32_t>;

// What starts each message of a round.
struct Header {
  static constexpr uint32_t kNoTensor = UINT32_MAX;

  uint32_t following = 0;  // the bytes of both parts; the Network reads this first
  uint32_t part_bytes = 0;
  uint64_t signature = 0;  // of the call, on which all ranks must agree
  double weight = 0;
  uint64_t count = 0;            // of tensors held, or of bytes to gather
  uint64_t refused = kNoTensor;  // the first tensor to fail the finite check so far
};

// The sockets, timeouts and failure detection, which Python provides. Either method may throw,
// after which the Exchange must not be used.
class Network {
 public:
  struct Transfer {
    uint32_t peer;
    Bytes header, part, shared;
    std::span<std::byte> inbox;  // takes a Header and the bytes that follow it
  };

  virtual ~Network() = default;

  // Sends and receives one message for each transfer.
  virtual void carry(std::span<const Transfer> transfers) = 0;

  // A chance to give up by throwing. Called every 50 ms or so, with the mapped peers that are
  // overdue.
  virtual void check(const std::vector<uint32_t>& awaited) = 0;
};

// Over long links a round costs far more than a cache miss or a few more bytes, so rounds are made
// larger and fewer. All ranks must have the same figures.
struct LongLinks {
  size_t part_bytes = 0;     // that a part may have, however large its team
  size_t one_hop_bytes = 0;  // of tensors that each rank may send to all, to save the second round
};

// One rank's end of the rounds. Used by one thread at a time.
class Exchange {
 public:
  // What a peer sent in the last round.
  struct Message {
    Header header;
    const std::byte *part = nullptr, *shared = nullptr;
  };

  // The most bytes that a part should have. It shrinks as a team grows, so that a rank touches
  // under 30 MB however many peers it has.
  static size_t largest_part(size_t team);
  static size_t mailbox_bytes(size_t ranks, size_t slot_bytes);

  // For each rank: its mailbox, or null to reach it through the network, and its host's number,
  // counted from 0 in order of appearance. Throws std::invalid_argument if they do not fit.
  Exchange(uint32_t rank, std::vector<std::shared_ptr<Region>> mailboxes,
           std::vector<uint32_t> hosts, size_t slot_bytes, LongLinks long_links = {});

  uint32_t rank() const { return rank_; }
  size_t slot_bytes() const { return slot_bytes_; }
  size_t part_bytes(const Team& team) const;  // how much of each slot its rounds should use
  const LongLinks& long_links() const { return long_links_; }
  const Team& world() const { return world_; }
  const std::vector<Team>& hosts() const { return hosts_; }
  uint32_t host_of(uint32_t rank) const { return peers_[rank].host; }
  bool mapped(uint32_t peer) const { return peers_[peer].mailbox != nullptr; }
  uint64_t bytes_sent(uint32_t peer) const { return peers_[peer].bytes_sent; }

  // Where to write the next round's part for a peer. This rank's own slot is for the shared part.
  std::byte* slot(uint32_t peer) const { return slot_in(*peers_[rank_].mailbox, side(), peer); }

  // Set the next round's parts, of at most slot_bytes() each. What a mapped peer is to read must
  // start at its slot; for others it may lie anywhere. `except` does without the shared part.
  void send(uint32_t peer, Bytes part) { peers_[peer].part = part; }
  void share(Bytes shared, uint32_t except = UINT32_MAX) { shared_ = shared, except_ = except; }

  // Where to write a reply to a mapped peer: over the part that it has just sent, in its mailbox.
  // That is faster than sharing from this rank's own slot, because those cache lines are at this
  // core already. After the next round the peer finds the reply in its slot().
  std::byte* answer_to(uint32_t peer) const {
    return slot_in(*peers_[peer].mailbox, published_ % 2, rank_);
  }

  // Sends the header and the parts that were set to the team, and waits for every member's.
  void round(const Team& team, const Header& header, Network& network);

  // Valid until the next round with that peer. Reading slot_bytes() of a part is always safe.
  const Message& from(uint32_t peer) const { return peers_[peer].message; }

  // Two slots of private memory.
  std::byte* scratch() const { return scratch_->data(); }

 private:
  using Clock = std::chrono::steady_clock;

  struct Peer {
    std::shared_ptr<Region> mailbox, inbox;  // one or the other
    uint32_t host = 0;
    uint64_t bytes_sent = 0;
    Bytes part;
    Header outgoing;
    Message message;
  };

  size_t side() const { return (published_ + 1) % 2; }
  std::byte* slot_in(const Region& mailbox, size_t side, uint32_t index) const;
  void publish(const Header& header);
  bool arrived(uint32_t peer) const;
  void await(uint32_t peer, Network& network);
  void check(const Team& awaited, Network& network);

  uint32_t rank_;
  size_t slot_bytes_;
  LongLinks long_links_;
  std::vector<Peer> peers_;
  Team world_;
  Team neighbours_;  // the mapped peers, without this rank
  std::vector<Team> hosts_;
  std::shared_ptr<Region> scratch_;
  std::vector<Network::Transfer> transfers_;
  Bytes shared_;
  uint32_t except_ = UINT32_MAX;
  uint32_t published_ = 0;  // how many rounds this rank has had with its neighbours
  Clock::time_point next_check_;
  Spinner spinner_;
};

}  // namespace gradpool
