// Exact changes: a sender's LosslessModel and its receivers' replicas.
#include "compression/lossless_model.h"

#include <numeric>
#include <stdexcept>
#include <thread>

#include "support.h"

namespace gradpool {
namespace {

class Lossless : public testing::Test {
 protected:
  struct Receiver {
    explicit Receiver(const Lossless& test) : replica(test.layout), model(test.layout) {}
    LosslessReplica replica;
    Model model;
  };

  // Writes random bytes, which make NaNs and subnormals too.
  void change(size_t bytes) {
    for (; bytes; --bytes) {
      const size_t i = random() % exact.views.size();
      exact.views.data[i][random() % exact.views.tensor(i).bytes] = std::byte(random());
    }
    ++version;
  }

  std::shared_ptr<const Changes> changes_for(Receiver& receiver) {
    return sender.pull(exact.views, version, receiver.replica.progress(layout->all()));
  }

  void expect_exact_pull(Receiver& receiver) {
    const auto changes = changes_for(receiver);
    EXPECT_TRUE(
        receiver.replica.apply(changes->plan, changes->payload.get(), receiver.model.views));
    EXPECT_TRUE(receiver.model.same_bits(exact));
  }

  const std::shared_ptr<const Layout> layout = layout_of({{DType::kFloat32, 2051},
                                                          {DType::kFloat64, 3},
                                                          {DType::kBFloat16, 40'000},
                                                          {DType::kUInt8, 1025, true}});
  std::mt19937 random{0};
  uint64_t version = 0;
  Model exact{layout};
  LosslessModel sender{layout, 1};
  Receiver first{*this}, second{*this};
};

TEST_F(Lossless, ReplicasAreExactAfterAnyGap) {
  for (int step = 0; step < 700; ++step) {
    change(step % 50 == 49 ? 9000 : step % 12);
    expect_exact_pull(first);
    if (step < 20 || step % 97 == 0 || step == 699) expect_exact_pull(second);
  }
}

TEST_F(Lossless, ReceiversAtOnePlaceShareAPayloadAndMayPullAtOnce) {
  EXPECT_EQ(changes_for(first), changes_for(second));
  for (int step = 0; step < 20; ++step) {
    change(30);
    std::jthread other([&] { expect_exact_pull(second); });
    expect_exact_pull(first);
  }
}

TEST_F(Lossless, ChangesThatStartPastAReplicaAreNotApplied) {
  expect_exact_pull(first);
  expect_exact_pull(second);
  change(40);
  expect_exact_pull(first);
  change(40);
  const auto changes = changes_for(first);
  EXPECT_FALSE(second.replica.apply(changes->plan, changes->payload.get(), second.model.views));
  expect_exact_pull(second);
}

// Under the sanitizers, since the payload has just its size.
TEST_F(Lossless, MutatedChangesAreAppliedOrRefused) {
  int taken = 0, refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    Receiver receiver(*this);
    expect_exact_pull(receiver);
    change(12);
    const auto changes = changes_for(receiver);
    CatchUp plan = changes->plan;
    std::vector<std::byte> payload(changes->payload.get(), changes->payload.get() + changes->bytes);
    if (trial % 4 == 0) plan.sizes[random() % plan.sizes.size()] = random() % 30;
    payload.resize(std::reduce(plan.sizes.begin(), plan.sizes.end()), std::byte{0xff});
    payload.shrink_to_fit();
    if (!payload.empty()) payload[random() % payload.size()] = std::byte(random());
    try {
      taken += receiver.replica.apply(plan, payload.data(), receiver.model.views);
    } catch (const std::invalid_argument&) {
      ++refused;
      expect_exact_pull(receiver);  // nothing of a refused payload stays
    }
  }
  EXPECT_GT(taken, 200);
  EXPECT_GT(refused, 200);
}

}  // namespace
}  // namespace gradpool
