// A group of ranks as threads of one process, for testing the collectives.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "collective/collectives.h"

namespace gradpool {

// Ranks on one host use the same mapping of each other's mailboxes, so that ThreadSanitizer sees
// both sides of every access. Messages between hosts go through queues.
class Ranks {
 public:
  static constexpr size_t kSlotBytes = 4096;  // small, so that small tensors take many rounds

  // `hosts` gives each rank's host, counted from 0 in order of appearance.
  explicit Ranks(const std::vector<uint32_t>& hosts);

  uint32_t size() const { return exchanges_.size(); }

  // Calls `body` on every rank at once, and waits for them all.
  void run(const std::function<void(uint32_t rank, const Call& call)>& body);

  // Stands for Network::check, if it is set.
  std::function<void(uint32_t rank, const std::vector<uint32_t>& awaited)> on_check;

 private:
  class QueueNetwork;
  using Queue = std::deque<std::vector<std::byte>>;

  std::vector<Exchange> exchanges_;
  std::mutex mutex_;
  std::condition_variable sent_;
  std::vector<std::vector<Queue>> queues_;  // by sender, then receiver
};

}  // namespace gradpool
