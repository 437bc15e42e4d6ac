#include "kernels/pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <latch>
#include <thread>

#include "kernels/float_mode.h"
#include "support.h"

namespace gradpool {
namespace {

bool visits_each_index_once(size_t count) {
  std::vector<int> visits(count);
  parallel_for(count, [&](size_t index) { ++visits[index]; });
  return visits == std::vector<int>(count, 1);
}

// Returns only if `count` threads are inside the body at once.
void meet(size_t count) {
  std::latch all(count);
  parallel_for(count, [&](size_t) { all.arrive_and_wait(); });
}

TEST(Pool, VisitsEachIndexOnce) {
  for (size_t limit : {1, 2, 5}) {
    const Threads threads(limit);
    for (size_t count : {0, 1, 2, 7, 1000}) EXPECT_TRUE(visits_each_index_once(count));
  }
}

TEST(Pool, UsesAsManyThreadsAsAllowedAndNoMore) {
  const Threads many(4);
  meet(4);
  const Threads few(2);
  std::vector<std::thread::id> ids(1000);
  parallel_for(ids.size(), [&](size_t index) {
    ids[index] = std::this_thread::get_id();
    if (index % 100 == 0) std::this_thread::yield();
  });
  std::sort(ids.begin(), ids.end());
  EXPECT_LE(std::unique(ids.begin(), ids.end()) - ids.begin(), 2);
}

TEST(Pool, RoundsAsItsCallerDoes) {
  const Threads threads(2);
  for (int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    std::latch both(2);
    parallel_for(2, [&](size_t) {
      both.arrive_and_wait();
      EXPECT_EQ(std::fegetround(), mode);
    });
  }
}

TEST(DefaultFloatMode, LastsForItsScope) {
  std::fesetround(FE_UPWARD);
  {
    const DefaultFloatMode mode;
    EXPECT_EQ(std::fegetround(), FE_TONEAREST);
  }
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

TEST(Pool, ServesConcurrentCallers) {
  const Threads threads(3);
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([] {
      for (int round = 0; round < 100; ++round) ASSERT_TRUE(visits_each_index_once(50));
    });
  }
}

TEST(Pool, WorksInAForkedChildEvenIfItWasBusy) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
#endif
  const Threads threads(2);
  std::latch busy(3), forked(1);
  std::jthread caller([&] {
    parallel_for(2, [&](size_t) {
      busy.count_down();
      forked.wait();
    });
  });
  busy.arrive_and_wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(2);
    _exit(visits_each_index_once(100) ? 0 : 1);
  }
  forked.count_down();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(Work, CoversEveryElementOnceAndSumsInAFixedOrder) {
  const size_t counts[] = {0, 5, 300'000, 0, 1, 1024, 70'001};
  Work work;
  for (size_t count : counts) work.add(count, 64);
  std::vector<double> totals;
  for (size_t limit : {1, 2, 5}) {
    const Threads threads(limit);
    std::vector<std::vector<char>> visits;
    for (size_t count : counts) visits.emplace_back(count);
    totals.push_back(work.run([&](size_t item, size_t begin, size_t end) {
      for (size_t i = begin; i < end; ++i) ++visits[item][i];
      return 1.0 / double(begin + item + 3);
    }));
    for (const auto& each : visits) EXPECT_TRUE(each == std::vector<char>(each.size(), 1));
    EXPECT_EQ(totals.back(), totals.front());
  }
}

}  // namespace
}  // namespace gradpool
