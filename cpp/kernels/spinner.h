// Polls briefly instead of sleeping, for an answer that is due sooner than a thread could be woken.
#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace gradpool {

// Tells the processor that this is a polling loop, so that it spares the core's other thread.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Yields the core between polls, so that with more processes than cores the awaited one can run. A
// yield to an unrelated busy process loses a whole time slice, which is worse than sleeping, so
// after one the Spinner does not poll for several times as long. Used by one thread at a time.
class Spinner {
 public:
  using Clock = std::chrono::steady_clock;

  // Returns true as soon as `ready()` does, or false when the caller should sleep instead.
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
