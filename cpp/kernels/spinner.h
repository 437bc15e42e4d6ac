// A brief wait that does not sleep, for an answer that is due sooner than a sleeper would wake.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace gradpool {

// Yields between looks, so that with more processes than cores the one that is awaited gets to
// run. But a yield to a busy stranger costs a whole time slice, where a sleeper would be woken at
// once, so spinning then rests for several times what was lost. Used by one thread at a time.
class Spinner {
 public:
  using Clock = std::chrono::steady_clock;

  // Returns whether `ready` held before it was time to sleep instead.
  template <class Ready>
  bool until(Ready ready) {
    const auto start = Clock::now();
    for (auto now = start; now >= next_spin_ && now - start < kSpin;) {
      sched_yield();
      const auto before = std::exchange(now, Clock::now());
      if (now - before > kTimeSlice) {
        next_spin_ = now + std::min<Clock::duration>(5 * (now - before), kLongestRest);
      }
      if (ready()) return true;
    }
    return false;
  }

 private:
  static constexpr std::chrono::microseconds kSpin{200};  // a few times a sleep and a wake
  static constexpr std::chrono::milliseconds kTimeSlice{1}, kLongestRest{50};

  Clock::time_point next_spin_;
};

}  // namespace gradpool
