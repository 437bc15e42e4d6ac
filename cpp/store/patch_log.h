// Lets a commit write a few parts of a large tensor without copying the rest of it.
//
// A commit writes to a plane that no reader holds, where the tensor is some commits out of date.
// The log remembers which parts those commits changed, so that only they are copied.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "kernels/pool.h"
#include "store/layout.h"

namespace gradpool {

// Consecutive elements of a tensor.
struct Run {
  size_t begin, count;
};
using Runs = std::vector<Run>;

// By tensor, the only elements that a commit changes.
using Patches = std::map<uint32_t, Runs>;

// Calls copy(i, offset, bytes) for each run i of elements of `item` bytes, in any order. Scattered
// runs each wait for memory, so those of `array` are prefetched, and many are shared among threads.
template <class Copy>
void for_each_run(const Runs& runs, size_t item, const std::byte* array, Copy&& copy) {
  constexpr size_t kAhead = 8, kMostBytes = 512, kShare = 512;
  const auto copy_share = [&](size_t share) {
    const size_t end = std::min(runs.size(), (share + 1) * kShare);
    for (size_t i = share * kShare; i < end; ++i) {
      if (i + kAhead < end) {
        const Run& next = runs[i + kAhead];
        for (size_t at = 0; at < next.count * item && at < kMostBytes; at += kAlignment) {
          __builtin_prefetch(array + next.begin * item + at);
        }
      }
      copy(i, runs[i].begin * item, runs[i].count * item);
    }
  };
  if (runs.size() <= kShare) return copy_share(0);
  parallel_for((runs.size() + kShare - 1) / kShare, std::ref(copy_share));
}

// The latest patches to one tensor, and how many of them each plane's copy has. It is void once
// the tensor is written in any other way. Not thread-safe.
class PatchLog {
 public:
  // The tensor in one plane.
  struct Copy {
    uint64_t plane;
    std::byte* data;
  };

  // Notes that `patch` is about to be written to `next`, and first makes `next` equal to `current`.
  // Returns false if the log does not reach back far enough: the caller must then copy the whole
  // tensor. The log stays right if the patch is never written.
  bool prepare(const Tensor& tensor, Copy current, Copy next, const Runs& patch);

  // The plane's copy has been given back to the system.
  void forget(uint64_t plane) { stamps_.erase(plane); }

 private:
  struct Entry {
    Runs runs;
    size_t cost;  // of copying them, in bytes
  };

  std::deque<Entry> entries_;
  uint64_t first_ = 0;                   // the number of the oldest entry
  size_t cost_ = 0;                      // of all entries
  std::map<uint64_t, uint64_t> stamps_;  // by plane, the number of the first entry that it lacks
};

}  // namespace gradpool
