#include "store/patch_log.h"

#include <algorithm>
#include <cstring>

namespace gradpool {
namespace {

constexpr size_t kRunCost = 256;  // the bytes that stream by while one jump waits for memory

}  // namespace

bool PatchLog::prepare(const Tensor& tensor, Copy current, Copy next, const Runs& patch) {
  const size_t item = item_size(tensor.dtype);
  const uint64_t now = first_ + entries_.size();
  const auto stamp = stamps_.find(next.plane);
  const bool known = stamp != stamps_.end();
  for (uint64_t number = known ? stamp->second : now; number < now; ++number) {
    for_each_run(entries_[number - first_].runs, item, next.data,
                 [&](size_t, size_t at, size_t bytes) {
                   std::memcpy(next.data + at, current.data + at, bytes);
                 });
  }

  // `next` gets its stamp when it is the current one, and so is known to have been written.
  stamps_.erase(next.plane);
  stamps_[current.plane] = now;
  size_t cost = kRunCost;
  for (const Run& run : patch) cost += run.count * item + kRunCost;
  entries_.push_back({patch, cost});
  cost_ += cost;

  // Entries go when no plane lacks them, or when copying the whole tensor would be as quick.
  uint64_t oldest = now;
  for (const auto& [plane, number] : stamps_) oldest = std::min(oldest, number);
  while (first_ < oldest || (first_ < now && cost_ > tensor.bytes)) {
    cost_ -= entries_.front().cost;
    entries_.pop_front();
    ++first_;
  }
  std::erase_if(stamps_, [&](const auto& each) { return each.second < first_; });
  return known;
}

}  // namespace gradpool
