#include "store/store.h"

#include <sys/resource.h>

#include <algorithm>
#include <list>
#include <stdexcept>
#include <thread>

#include "support.h"

namespace gradpool {
namespace {

using namespace std::chrono_literals;

// Tensors of several pages that end inside one, and each hold a single repeated value.
class Stores : public testing::TestWithParam<bool> {
 protected:
  static constexpr size_t kCount = 1500, kTensorBytes = 8 * kCount, kModelBytes = 3 * kTensorBytes;

  static void increment(const Views& current, const Views& next) {
    for (size_t i = 0; i < next.size(); ++i) {
      std::fill_n(reinterpret_cast<double*>(next.data[i]), kCount,
                  element<double>(current.data[i], 0) + 1);
    }
  }

  uint64_t commit(const std::vector<uint32_t>& touched = {0, 1, 2}) {
    return store.commit(touched, increment);
  }

  // Each tensor's value, or -1 for one that is torn.
  Values read(const Views& views) const {
    Values values;
    for (const std::byte* data : views.data) {
      const bool uniform = std::memcmp(data, data + 8, kTensorBytes - 8) == 0;
      values.push_back(uniform ? element<double>(data, 0) : -1);
    }
    return values;
  }
  Values read(const Store::Pin& pin) const { return read(pin.views(layout->all())); }

  static std::shared_ptr<Region> region_of(const Store::Pin& pin) {
    return pin.version().planes[pin.version().table[0]]->region;
  }

  const std::shared_ptr<const Layout> layout =
      layout_of(std::vector<Tensor>(3, {DType::kFloat64, kCount}));
  Store store{Model(layout).views, 0, GetParam()};
};

TEST_P(Stores, NeedEveryTensorToStart) {
  EXPECT_THROW(Store(Model(layout, {{1}}).views, 0, GetParam()), std::invalid_argument);
}

TEST_P(Stores, NeverChangeAPinnedVersion) {
  const Store::Pin first = store.pin();
  for (uint64_t number = 1; number <= 10; ++number) EXPECT_EQ(commit(), number);
  EXPECT_EQ(first.version().number, 0u);
  EXPECT_EQ(read(first), (Values{0, 0, 0}));
  EXPECT_EQ(read(store.pin()), (Values{10, 10, 10}));
}

TEST_P(Stores, AlternateBetweenTwoPlanesWithoutReaders) {
  for (int i = 0; i < 50; ++i) commit();
  EXPECT_EQ(store.resident_bytes(), 2 * kModelBytes);
}

TEST_P(Stores, PayOnlyForWhatACommitTouches) {
  const Views before = store.pin().views({0, 2});
  for (int i = 0; i < 5; ++i) commit({1});
  commit({});
  EXPECT_EQ(store.pin().version().number, 6u);
  EXPECT_EQ(read(store.pin()), (Values{0, 5, 0}));
  EXPECT_EQ(store.pin().views({0, 2}).data, before.data);
  EXPECT_EQ(store.resident_bytes(), kModelBytes + kTensorBytes);
}

TEST_P(Stores, PublishNothingWhenTheWriterThrows) {
  const auto failing = [](const Views& current, const Views& next) {
    increment(current, next);
    throw std::runtime_error("failed");
  };
  for (int i = 0; i < 3; ++i) EXPECT_THROW(store.commit({0, 1}, failing), std::runtime_error);
  EXPECT_EQ(read(store.pin()), (Values{0, 0, 0}));
  EXPECT_EQ(commit({1, 2}), 1u);
  EXPECT_EQ(read(store.pin()), (Values{0, 1, 1}));
}

TEST_P(Stores, GiveMemoryBackAfterABurstOfReaders) {
  std::vector<Store::Pin> pins;
  for (int i = 0; i < 100; ++i) {  // more planes than may be shared
    pins.push_back(store.pin());
    commit();
  }
  store.trim(0s);
  for (double i = 0; i < 100; ++i) EXPECT_EQ(read(pins[i]), (Values{i, i, i}));
  pins.clear();
  store.trim(1h);
  EXPECT_EQ(store.resident_bytes(), 101 * kModelBytes);
  store.trim(0s);
  EXPECT_EQ(store.resident_bytes(), 2 * kModelBytes);
  commit();
  EXPECT_EQ(read(store.pin()), (Values{101, 101, 101}));
}

TEST_P(Stores, HoldMoreVersionsThanOnePageOfSlots) {
  std::vector<Store::Pin> pins;
  for (int i = 0; i < 1100; ++i) {
    pins.push_back(store.pin());
    commit({});
  }
  for (size_t i = 0; i < pins.size(); ++i) ASSERT_EQ(pins[i].version().number, i);
}

TEST_P(Stores, ListOnlyAVersionsOwnPlanesAndReuseWhicheverIsFreed) {
  std::list<Store::Pin> pins;
  for (int i = 0; i < 300; ++i) {
    pins.push_back(store.pin());
    commit();
  }
  EXPECT_EQ(store.pin().version().planes.size(), 1u);
  for (int place : {250, 3, 64}) {
    const auto dropped = std::next(pins.begin(), place);
    const auto freed = region_of(*dropped);
    pins.erase(dropped);
    pins.push_back(store.pin());
    commit();
    EXPECT_EQ(region_of(store.pin()), freed);
  }
  EXPECT_EQ(store.resident_bytes(), 301 * kModelBytes);
  for (const Store::Pin& pin : pins) EXPECT_EQ(read(pin), Values(3, pin.version().number));
}

TEST_P(Stores, NeverRewriteARetiredVersionAndThenDropIt) {
  commit();
  const auto region = region_of(store.pin());
  store.pin().retire();
  for (int i = 0; i < 5; ++i) commit();
  store.trim(0s);
  EXPECT_EQ(read(Views::packed(layout, layout->all(), region->data())), (Values{1, 1, 1}));
  EXPECT_EQ(region.use_count(), 1);
  EXPECT_EQ(store.planes_dropped(), 1u);
  EXPECT_EQ(store.resident_bytes(), 2 * kModelBytes);
}

TEST_P(Stores, KeepEveryPinTrueThroughRandomUse) {
  std::mt19937 generator;
  std::list<std::pair<Store::Pin, Values>> pins;
  Values expected(3);
  for (int turn = 0; turn < 2000; ++turn) {
    std::vector<uint32_t> touched;
    for (uint32_t index : layout->all()) {
      if (generator() % 2) continue;
      touched.push_back(index);
      ++expected[index];
    }
    commit(touched);
    if (generator() % 3 == 0) pins.emplace_back(store.pin(), expected);
    if (generator() % 50 == 0) store.pin().retire();
    if (generator() % 5 == 0) store.trim(0s);
    pins.remove_if([&](const auto&) { return generator() % 12 == 0; });
    ASSERT_EQ(read(store.pin()), expected);
    for (const auto& [pin, values] : pins) ASSERT_EQ(read(pin), values);
  }
  pins.clear();
  commit();
  store.trim(0s);
  EXPECT_LE(store.resident_bytes(), 2 * kModelBytes);
}

TEST_P(Stores, LetReadersPinWhileACommitIsWriting) {
  store.commit({0}, [&](const Views& current, const Views& next) {
    increment(current, next);
    std::jthread([&] { EXPECT_EQ(read(store.pin()), (Values{0, 0, 0})); });
  });
}

TEST_P(Stores, ShowConcurrentReadersWholeVersionsAndCountEveryCommit) {
  constexpr double kCommits = 600;
  const auto reader = [&](bool retires) {
    for (double seen = 0; seen < 2 * kCommits;) {
      const Store::Pin pin = store.pin();
      const double number = pin.version().number;
      ASSERT_GE(number, seen);
      if (retires && number > seen && pin.version().number % 16 == 0) pin.retire();
      seen = number;
      std::this_thread::yield();
      ASSERT_EQ(read(pin), (Values{number, number, number}));
    }
  };
  const auto writer = [&] {
    for (int i = 0; i < kCommits; ++i) {
      commit();
      if (i % 4 == 0) std::this_thread::yield();
      if (i % 20 == 0) store.trim(0s);
      if (i == kCommits / 2) store.share();
    }
  };
  {
    const std::jthread threads[] = {std::jthread(reader, false), std::jthread(reader, true),
                                    std::jthread(writer), std::jthread(writer)};
  }
  EXPECT_EQ(read(store.pin()), Values(3, 2 * kCommits));
}

#if defined(__linux__)

TEST_P(Stores, MoveToSharedMemoryUnderTheSameNumber) {
  commit({1});
  const Store::Pin before = store.pin();
  store.share();
  const Store::Pin after = store.pin();
  EXPECT_EQ(after.version().number, 1u);
  EXPECT_EQ(read(before), (Values{0, 1, 0}));
  EXPECT_EQ(read(after), (Values{0, 1, 0}));
  const auto mapped = Region::attach(region_of(after)->fd(), false);
  EXPECT_EQ(element<double>(mapped->data(), 0), 0);
}

TEST_P(Stores, CommitWithoutAFreeDescriptor) {
  store.share();
  commit({});
  rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit none{0, limit.rlim_max};
  std::vector<Store::Pin> pins;
  setrlimit(RLIMIT_NOFILE, &none);
  for (int i = 0; i < 3; ++i) {
    pins.push_back(store.pin());
    commit();
  }
  setrlimit(RLIMIT_NOFILE, &limit);
  EXPECT_LT(region_of(store.pin())->fd(), 0);
  commit();
  EXPECT_GE(region_of(store.pin())->fd(), 0);
  EXPECT_EQ(read(store.pin()), (Values{4, 4, 4}));
}

#endif

INSTANTIATE_TEST_SUITE_P(, Stores, testing::Bool(),
                         [](const auto& each) { return each.param ? "Shared" : "Private"; });

}  // namespace
}  // namespace gradpool
