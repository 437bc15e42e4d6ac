// Pulls of changes: a server's RoundedModel and its clients' replicas.
#include "compression/rounded_model.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <thread>

#include "support.h"

namespace gradpool {
namespace {

using Sent = std::vector<uint8_t>;
constexpr uint8_t kWhole = CatchUp::kWhole;

double distance(const Values& a, const Values& b) {
  double most = 0;
  for (size_t i = 0; i < a.size(); ++i) most = std::max(most, std::abs(a[i] - b[i]));
  return most;
}

class RoundedPulls : public testing::TestWithParam<IntegerEncoding> {
 protected:
  struct Client {
    explicit Client(const RoundedPulls& test)
        : replica(test.layout, test.GetParam()), model(test.layout) {}
    RoundedReplica replica;
    Model model;
  };

  // Returns what was sent of each tensor.
  Sent pull(Client& client, const Model& exact, uint64_t version,
            const std::vector<uint32_t>& indices = {0, 1, 2, 3, 4}) {
    const auto reply =
        server.pull(exact.views.select(indices), version, client.replica.progress(indices));
    EXPECT_EQ(reply->bytes, client.replica.payload_bytes(indices, reply->plan));
    EXPECT_TRUE(client.replica.apply(reply->plan, reply->payload.get(),
                                     client.model.views.select(indices)));
    return reply->plan.sent;
  }

  Model random(unsigned seed) const { return Model::random(layout, seed); }

  // Three parameters, a buffer, and a parameter too small to gain from rounding.
  const std::shared_ptr<const Layout> layout = layout_of({{DType::kFloat32, 2051},
                                                          {DType::kFloat64, 1100},
                                                          {DType::kFloat16, 333},
                                                          {DType::kFloat32, 300, true},
                                                          {DType::kFloat32, 1}});
  RoundedModel server{layout, GetParam(), 1};
  Client client{*this}, other{*this};
};

TEST_P(RoundedPulls, StartExactAndShrinkTheErrorWithEachRound) {
  EXPECT_EQ(pull(client, random(0), 0), Sent(5, kWhole));
  EXPECT_TRUE(client.model.same_bits(random(0)));
  const Model exact = random(1);
  const double levels = GetParam().bits == 8 ? 127 : 7;
  for (uint64_t version = 1; version < 25; ++version) {
    Values errors;
    for (uint32_t index : {0, 1, 2}) errors.push_back(distance(client.model[index], exact[index]));
    EXPECT_EQ(pull(client, exact, version), (Sent{1, 1, 1, kWhole, kWhole}));
    for (uint32_t index : {0, 1, 2})
      EXPECT_LE(distance(client.model[index], exact[index]), 1.01 * errors[index] / levels);
  }
  EXPECT_TRUE(client.model.same_bits(exact));
  EXPECT_EQ(pull(client, exact, 24), Sent(5, 0));
}

TEST_P(RoundedPulls, GiveEveryClientTheSameBitsOnEveryBuild) {
  std::mt19937 generator;
  for (uint64_t version = 0; version < 80; version += 1 + (generator() % 4 == 0)) {
    const Model exact = random(version);
    select_kernels(available_kernels()[generator() % available_kernels().size()]->name);
    pull(client, exact, version);
    select_kernels(available_kernels().back()->name);
    if (generator() % 3) continue;
    pull(other, exact, version);
    ASSERT_TRUE(other.model.same_bits(client.model)) << version;
  }
}

TEST_P(RoundedPulls, SendMovesOnlyWhileTheyAreSmallerThanTheTensor) {
  const uint8_t most = GetParam().bits == 8 ? 3 : 7;
  uint64_t version = 0;
  pull(client, random(0), version);
  for (uint8_t behind = 1; behind <= most + 1; ++behind) {
    for (int i = 0; i < behind; ++i) ++version, pull(other, random(version), version);
    EXPECT_EQ(pull(client, random(version), version)[0], behind <= most ? behind : kWhole);
  }
}

TEST_P(RoundedPulls, MoveATensorOnlyInTheRoundsThatHoldIt) {
  pull(client, random(0), 0);
  for (uint64_t version = 1; version <= 12; ++version)
    server.note_round(version, {version == 5 ? 0u : 2u});
  server.note_round(13, {1});  // later than the version pulled next
  EXPECT_EQ(pull(client, random(0), 12, {0, 1, 3}), (Sent{1, 0, 0}));
  EXPECT_EQ(pull(client, random(0), 13), (Sent{0, 1, kWhole, 0, 0}));
}

TEST_P(RoundedPulls, SendWholeWhatNoMoveCanReach) {
  pull(client, Model(layout), 0);
  const Model wild(layout);
  put(DType::kFloat32, wild.views.data[0], 2050, NAN);
  put(DType::kFloat64, wild.views.data[1], 0, 1e300);
  put(DType::kFloat16, wild.views.data[2], 7, -INFINITY);
  EXPECT_EQ(pull(client, wild, 1), Sent(5, kWhole));
  EXPECT_TRUE(client.model.same_bits(wild));
  EXPECT_EQ(pull(client, random(1), 2), Sent(5, kWhole));
}

TEST_P(RoundedPulls, NeverRoundAFiniteValueToInfinity) {
  pull(client, Model(layout, {{}, {}, {64992, -60000}}), 0, {2});
  pull(client, Model(layout, {{}, {}, {65504, -54880}}), 1, {2});
  EXPECT_EQ(client.model[2][0], 65504);
}

TEST_P(RoundedPulls, RefuseWhatDoesNotFollowOn) {
  const Model exact = random(0);
  pull(client, exact, 0);
  const auto reply = server.pull(exact.views, 1, client.replica.progress(layout->all()));
  EXPECT_EQ(server.pull(exact.views, 0, {}), nullptr);
  EXPECT_FALSE(other.replica.apply(reply->plan, reply->payload.get(), other.model.views));
  EXPECT_TRUE(client.replica.apply(reply->plan, reply->payload.get(), client.model.views));
  EXPECT_FALSE(client.replica.apply(reply->plan, reply->payload.get(), client.model.views));
  EXPECT_THROW(server.pull(exact.views, 1, {1, {1}}), std::invalid_argument);
  EXPECT_THROW(client.replica.payload_bytes({3}, {{1, {2}}, {1}}), std::invalid_argument);
  EXPECT_EQ(server.pull(exact.views.select({0}), 1, {1, {99}})->plan.sent, Sent{kWhole});
}

TEST_P(RoundedPulls, ForgetEveryTensorOfAnotherHistory) {
  pull(client, random(0), 0);
  RoundedModel restarted(layout, GetParam(), 2);
  const Model exact = random(1);
  for (uint32_t index : layout->all()) {
    const auto reply =
        restarted.pull(exact.views.select({index}), 0, client.replica.progress({index}));
    EXPECT_TRUE(client.replica.apply(reply->plan, reply->payload.get(),
                                     client.model.views.select({index})));
  }
  EXPECT_TRUE(client.model.same_bits(exact));
}

TEST_P(RoundedPulls, ShareOnePayloadAmongConcurrentClients) {
  const Model exact = random(0);
  std::shared_ptr<const Changes> replies[4];
  {
    std::vector<std::jthread> threads;
    for (auto& reply : replies)
      threads.emplace_back([&] { reply = server.pull(exact.views, 0, {}); });
    server.note_round(1, {0});
  }
  for (const auto& reply : replies) EXPECT_EQ(reply, replies[0]);
}

INSTANTIATE_TEST_SUITE_P(, RoundedPulls, testing::Values(kInt8Encoding, kInt4Encoding),
                         [](const auto& each) { return "Int" + std::to_string(each.param.bits); });

}  // namespace
}  // namespace gradpool
