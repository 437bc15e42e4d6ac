// Moves bytes from every rank to every other, a slot's worth for each pair in each round. Gathers
// and scatters are the cases in which most pairs have nothing to move.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "collective/collectives.h"

namespace gradpool {
namespace {

// At most `count` bytes from `offset` on. Empty past the end.
template <class Byte>
std::span<Byte> window(std::span<Byte> bytes, size_t offset, size_t count) {
  bytes = bytes.subspan(std::min(offset, bytes.size()));
  return bytes.first(std::min(count, bytes.size()));
}

// Copies bytes into a slot, where mapped peers can read them.
Bytes staged(Bytes bytes, std::byte* slot) {
  std::ranges::copy(bytes, slot);
  return {slot, bytes.size()};
}

}  // namespace

bool all_to_all(const Call& call, std::span<const Bytes> outgoing,
                std::span<const std::span<std::byte>> incoming) {
  Exchange& exchange = call.exchange;
  const Team& world = exchange.world();
  const uint32_t rank = exchange.rank();
  const bool shared = outgoing.size() == 1;
  if (incoming.size() != world.size() || !(shared || outgoing.size() == world.size()) ||
      outgoing[shared ? 0 : rank].size() != incoming[rank].size()) {
    throw std::invalid_argument("the buffers do not match the ranks");
  }
  const size_t step = exchange.part_bytes(world);
  const Header header{.signature = call.signature,
                      .count = std::ranges::max(outgoing, {}, &Bytes::size).size()};

  for (size_t done = 0, longest = 1; done < longest; done += step) {
    const Bytes own = window(outgoing[shared ? 0 : rank], done, step);
    if (shared) {
      exchange.share(staged(own, exchange.slot(rank)));
    } else {
      for (uint32_t peer : world) {
        if (peer == rank) continue;
        const Bytes part = window(outgoing[peer], done, step);
        exchange.send(peer, exchange.mapped(peer) ? staged(part, exchange.slot(peer)) : part);
      }
    }
    exchange.round(world, header, call.network);
    if (!agreed(call)) return false;

    for (uint32_t peer : world) {
      const Exchange::Message& message = exchange.from(peer);
      longest = std::max<size_t>(longest, message.header.count);
      const std::byte* const source = peer == rank ? own.data()
                                      : shared     ? message.shared
                                                   : message.part;
      const std::span<std::byte> target = window(incoming[peer], done, step);
      if (!target.empty()) std::memmove(target.data(), source, target.size());
    }
  }
  return true;
}

}  // namespace gradpool
