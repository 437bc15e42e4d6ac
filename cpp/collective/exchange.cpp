#include "collective/exchange.h"

#include <unistd.h>
#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>
#include <ctime>
#include <stdexcept>
#include <utility>

#include "store/layout.h"

namespace gradpool {
namespace {

using namespace std::chrono_literals;

constexpr auto kCheckEvery = 50ms;
constexpr size_t kControlBytes = 4096;
constexpr int kEagerPolls = 64;  // a microsecond or two, which is about what a small round takes

// The start of a mailbox. Only its owner writes this part.
struct Control {
  // Both are sequentially consistent: a waiter sets `sleeping` and then reads `published`, its
  // peer does the reverse, and so at least one of them sees the other.
  alignas(kAlignment) std::atomic<uint32_t> published;
  alignas(kAlignment) std::atomic<uint32_t> sleeping;
  struct alignas(kAlignment) {
    Header header;
  } sides[2];
};
static_assert(sizeof(Control) <= kControlBytes);

Control& control(const Region& mailbox) { return *reinterpret_cast<Control*>(mailbox.data()); }

#if defined(__linux__)

void sleep_while(std::atomic<uint32_t>& word, uint32_t value) {
  const timespec limit{0, std::chrono::nanoseconds(kCheckEvery).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
}

void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

#else  // no mailbox is ever shared

void sleep_while(std::atomic<uint32_t>&, uint32_t) {}
void wake_all(std::atomic<uint32_t>&) {}

#endif

}  // namespace

size_t Exchange::largest_part(size_t team) {
  constexpr size_t kRoundPages = 1024, kPage = 4096;
  return kRoundPages / std::clamp<size_t>(team, 1, kRoundPages) * kPage;
}

size_t Exchange::part_bytes(const Team& team) const {
  return std::min(slot_bytes_, std::max(largest_part(team.size()), long_links_.part_bytes));
}

size_t Exchange::mailbox_bytes(size_t ranks, size_t slot_bytes) {
  return kControlBytes + 2 * ranks * slot_bytes;
}

Exchange::Exchange(uint32_t rank, std::vector<std::shared_ptr<Region>> mailboxes,
                   std::vector<uint32_t> hosts, size_t slot_bytes, LongLinks long_links)
    : rank_(rank), slot_bytes_(slot_bytes), long_links_(long_links), peers_(mailboxes.size()) {
  if (rank >= peers_.size() || hosts.size() != peers_.size() || !mailboxes[rank] ||
      slot_bytes == 0 || slot_bytes % (2 * kAlignment) != 0 || slot_bytes > INT_MAX / 2 ||
      long_links.part_bytes % (2 * kAlignment) != 0) {
    throw std::invalid_argument("impossible ranks or slots");
  }
  for (uint32_t index = 0; index < peers_.size(); ++index) {
    Peer& peer = peers_[index];
    peer.mailbox = std::move(mailboxes[index]);
    peer.host = hosts[index];
    if (peer.host > hosts_.size()) throw std::invalid_argument("hosts are out of order");
    if (peer.host == hosts_.size()) hosts_.emplace_back();
    hosts_[peer.host].push_back(index);
    world_.push_back(index);
    if (!peer.mailbox) {
      peer.inbox = Region::allocate(sizeof(Header) + 2 * slot_bytes);
    } else if (peer.mailbox->size() < mailbox_bytes(peers_.size(), slot_bytes) ||
               !peer.mailbox->writable() || peer.host != hosts[rank]) {
      throw std::invalid_argument("a mailbox is too small, read-only or of another host");
    } else if (index != rank) {
      neighbours_.push_back(index);
    }
  }
  scratch_ = Region::allocate(2 * slot_bytes);
}

void Exchange::round(const Team& team, const Header& header, Network& network) {
  bool with_neighbours = false;
  transfers_.clear();
  for (uint32_t index : team) {
    if (index == rank_) continue;
    Peer& peer = peers_[index];
    const Bytes part = std::exchange(peer.part, {});
    const Bytes shared = index == except_ ? Bytes{} : shared_;
    peer.bytes_sent += sizeof(Header) + part.size() + shared.size();
    if (peer.mailbox) {
      with_neighbours = true;
      continue;
    }
    peer.outgoing = header;
    peer.outgoing.part_bytes = static_cast<uint32_t>(part.size());
    peer.outgoing.following = static_cast<uint32_t>(part.size() + shared.size());
    transfers_.push_back({index, std::as_bytes(std::span(&peer.outgoing, 1)), part, shared,
                          std::span(peer.inbox->data(), peer.inbox->size())});
  }
  share({});
  peers_[rank_].message.header = header;

  const size_t used = side();
  if (with_neighbours) publish(header);
  if (!transfers_.empty()) network.carry(transfers_);
  for (const Network::Transfer& transfer : transfers_) {
    Message& message = peers_[transfer.peer].message;
    std::memcpy(&message.header, transfer.inbox.data(), sizeof(Header));
    message.part = transfer.inbox.data() + sizeof(Header);
    message.shared = message.part + std::min<size_t>(message.header.part_bytes, slot_bytes_);
  }
  if (with_neighbours) {
    for (uint32_t index : neighbours_) {
      await(index, network);
      const Region& mailbox = *peers_[index].mailbox;
      peers_[index].message = {control(mailbox).sides[used].header, slot_in(mailbox, used, rank_),
                               slot_in(mailbox, used, index)};
    }
  }
  if (Clock::now() >= next_check_) check({}, network);
}

std::byte* Exchange::slot_in(const Region& mailbox, size_t side, uint32_t index) const {
  return mailbox.data() + kControlBytes + (side * peers_.size() + index) * slot_bytes_;
}

// Tells the neighbours that this round's side of the mailbox is complete.
void Exchange::publish(const Header& header) {
  Control& own = control(*peers_[rank_].mailbox);
  own.sides[side()].header = header;
  own.published = ++published_;
  const auto sleeps = [&](uint32_t peer) { return control(*peers_[peer].mailbox).sleeping != 0; };
  if (std::ranges::any_of(neighbours_, sleeps)) wake_all(own.published);
}

// Whether a neighbour has published the current round. It is at most one round behind or ahead.
bool Exchange::arrived(uint32_t peer) const {
  return control(*peers_[peer].mailbox).published != published_ - 1;
}

// Waits for a neighbour's round: first by polling without leaving the core, then with yields, then
// asleep on its counter as a futex.
void Exchange::await(uint32_t peer, Network& network) {
  for (int poll = 0; poll < kEagerPolls; ++poll) {
    if (arrived(peer)) return;
    relax();
  }
  if (spinner_.until([&] { return arrived(peer); })) return;
  Control& own = control(*peers_[rank_].mailbox);
  while (true) {
    own.sleeping = 1;
    sleep_while(control(*peers_[peer].mailbox).published, published_ - 1);
    own.sleeping = 0;
    if (arrived(peer)) return;
    Team awaited = neighbours_;
    std::erase_if(awaited, [&](uint32_t index) { return arrived(index); });
    check(awaited, network);
  }
}

void Exchange::check(const Team& awaited, Network& network) {
  network.check(awaited);
  next_check_ = Clock::now() + kCheckEvery;
}

}  // namespace gradpool
