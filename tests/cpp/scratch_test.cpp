#include "kernels/scratch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

namespace gradpool {
namespace {

TEST(Scratch, ReusesAFreedBlockForALargerVectorOfTheSameClass) {
  const void* first = Scratch<char>(600'000).data();
  const Scratch<char> second(1 << 20, 'x');
  EXPECT_EQ(second.data(), first);
}

TEST(Scratch, NeverGivesOneBlockToTwoThreads) {
  std::vector<std::jthread> threads;
  for (char mark = 1; mark <= 4; ++mark) {
    threads.emplace_back([mark] {
      for (size_t size : {0, 1, 32'768, 32'769, 65'536, 65'537, (4 << 20) + 1}) {
        for (int turn = 0; turn < (size < 100'000 ? 20 : 1); ++turn) {
          const Scratch<char> block(size, mark);
          std::this_thread::yield();
          ASSERT_EQ(static_cast<size_t>(std::ranges::count(block, mark)), size);
        }
      }
    });
  }
}

}  // namespace
}  // namespace gradpool
