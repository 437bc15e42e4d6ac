#include "ranks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

namespace gradpool {

class Ranks::QueueNetwork : public Network {
 public:
  QueueNetwork(Ranks& ranks, uint32_t rank) : ranks_(ranks), rank_(rank) {}

  void carry(std::span<const Transfer> transfers) override {
    std::unique_lock lock(ranks_.mutex_);
    for (const Transfer& transfer : transfers) {
      std::vector<std::byte>& message = ranks_.queues_[rank_][transfer.peer].emplace_back();
      for (Bytes bytes : {transfer.header, transfer.part, transfer.shared}) {
        message.insert(message.end(), bytes.begin(), bytes.end());
      }
    }
    ranks_.sent_.notify_all();
    for (const Transfer& transfer : transfers) {
      Queue& queue = ranks_.queues_[transfer.peer][rank_];
      ranks_.sent_.wait(lock, [&] { return !queue.empty(); });
      ASSERT_LE(queue.front().size(), transfer.inbox.size());
      std::ranges::copy(queue.front(), transfer.inbox.begin());
      queue.pop_front();
    }
  }

  void check(const std::vector<uint32_t>& awaited) override {
    if (ranks_.on_check) ranks_.on_check(rank_, awaited);
  }

 private:
  Ranks& ranks_;
  uint32_t rank_;
};

Ranks::Ranks(const std::vector<uint32_t>& hosts)
    : queues_(hosts.size(), std::vector<Queue>(hosts.size())) {
  std::vector<std::shared_ptr<Region>> mailboxes(hosts.size());
  for (auto& mailbox : mailboxes) {
    mailbox = Region::allocate_shared(Exchange::mailbox_bytes(hosts.size(), kSlotBytes));
  }
  for (uint32_t rank = 0; rank < hosts.size(); ++rank) {
    auto mapped = mailboxes;
    for (uint32_t peer = 0; peer < hosts.size(); ++peer) {
      if (hosts[peer] != hosts[rank]) mapped[peer] = nullptr;
    }
    exchanges_.emplace_back(rank, mapped, hosts, kSlotBytes);
  }
}

void Ranks::run(const std::function<void(uint32_t, const Call&)>& body) {
  std::vector<std::jthread> threads;
  for (uint32_t rank = 0; rank < size(); ++rank) {
    threads.emplace_back([&, rank] {
      QueueNetwork network(*this, rank);
      body(rank, {exchanges_[rank], network, 0});
    });
  }
}

}  // namespace gradpool
