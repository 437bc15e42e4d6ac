// The collectives and the Exchange under them, with ranks as threads.
#include <algorithm>
#include <cmath>
#include <latch>
#include <stdexcept>
#include <string>

#include "ranks.h"
#include "step/step.h"
#include "support.h"

namespace gradpool {
namespace {

using Hosts = std::vector<uint32_t>;

// One layout that goes in a single round, and one that takes many.
std::vector<std::shared_ptr<const Layout>> layouts() {
  std::vector<std::shared_ptr<const Layout>> all;
  for (size_t count : {7, 3001}) {
    all.push_back(layout_of({{DType::kFloat32, 5 * count},
                             {DType::kBFloat16, count},
                             {DType::kFloat32, 0},
                             {DType::kInt64, count},
                             {DType::kFloat64, count, true}}));
  }
  return all;
}

// Small whole numbers, whose sums are exact in every dtype and in any order.
std::vector<Values> values_for(const Layout& layout, uint32_t seed) {
  std::minstd_rand generator(seed + 1);
  std::vector<Values> tensors;
  for (uint32_t index : layout.all()) {
    Values& values = tensors.emplace_back(layout[index].count);
    for (double& value : values) value = int(generator() % 17) - 8;
  }
  return tensors;
}

Model whole_model(const std::shared_ptr<const Layout>& layout, const std::vector<Values>& values) {
  Model model(layout);
  scan(Model(layout, values).views, &model.views, false);
  return model;
}

// What `op` should make of one element's values, with equal weights.
double reduced(Op op, const Tensor& tensor, const Values& values) {
  double sum = 0;
  for (double value : values) sum += value;
  if (op == Op::kMin) return std::ranges::min(values);
  if (op == Op::kMax || (op == Op::kMean && !is_float(tensor.dtype)))
    return std::ranges::max(values);
  if (op == Op::kSum && !(tensor.buffer && is_float(tensor.dtype))) return sum;
  return sum / values.size();
}

class Collectives : public testing::TestWithParam<Hosts> {
 protected:
  Ranks ranks{GetParam()};
};

TEST_P(Collectives, ReduceInPlaceWithEveryOpFlatAndHierarchical) {
  for (const auto& layout : layouts()) {
    std::vector<std::vector<Values>> inputs;
    for (uint32_t rank = 0; rank < ranks.size(); ++rank)
      inputs.push_back(values_for(*layout, rank));
    for (Op op : {Op::kMean, Op::kSum, Op::kMax, Op::kMin}) {
      std::vector<Values> results = inputs[0];
      Values column(ranks.size());
      for (uint32_t index : layout->all()) {
        for (size_t i = 0; i < results[index].size(); ++i) {
          for (uint32_t rank = 0; rank < ranks.size(); ++rank)
            column[rank] = inputs[rank][index][i];
          results[index][i] = reduced(op, (*layout)[index], column);
        }
      }
      const Model expected = whole_model(layout, results);
      ranks.run([&](uint32_t rank, const Call& call) {
        for (bool hierarchical : {false, true}) {
          const Model model = whole_model(layout, inputs[rank]);
          EXPECT_TRUE(
              reduce(call, model.views, model.views, {.op = op, .hierarchical = hierarchical}));
          EXPECT_TRUE(model.same_bits(expected)) << "op " << int(op) << " on rank " << rank;
        }
      });
    }
  }
}

TEST_P(Collectives, ReduceWithAKeptPlanAsWithANewOne) {
  struct Turn {
    Op op;
    double weight;               // of the last rank
    std::vector<uint32_t> held;  // by the last rank
  };
  const std::vector<uint32_t> all = {0, 1, 2, 3, 4};
  const Turn turns[] = {{Op::kMean, 1, all}, {Op::kMean, 1, all}, {Op::kMean, 3, all},
                        {Op::kSum, 3, all},  {Op::kSum, 3, {1}},  {Op::kSum, 3, all},
                        {Op::kSum, 3, {}},   {Op::kSum, 3, all}};
  const auto both = layouts();
  ranks.run([&](uint32_t rank, const Call& call) {
    const bool last = rank + 1 == ranks.size();
    std::optional<Reduction> kept;
    for (const auto& layout : both) {
      const Model model = Model::random(layout, rank);
      for (const Turn& turn : turns) {
        const Views source = model.views.select(last ? turn.held : all);
        const ReduceOptions options{.op = turn.op, .weight = last ? turn.weight : 1};
        const Model expected = Model::random(layout, 99), target = Model::random(layout, 99);
        EXPECT_TRUE(reduce(call, source, expected.views, options));
        EXPECT_TRUE(reduce(call, source, target.views, options, &kept));
        EXPECT_TRUE(target.same_bits(expected)) << "turn " << &turn - turns;
      }
    }
  });
}

TEST_P(Collectives, ReduceToAServersBitsWithWeightsAndMissingTensors) {
  const std::vector<std::vector<uint32_t>> held = {{0, 1, 3}, {0, 1, 2, 3}, {}, {0}, {1, 3}};
  for (const auto& layout : layouts()) {
    std::vector<Model> models;
    std::vector<Contribution> contributions;
    Values weights;
    models.reserve(ranks.size());
    for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
      Model& model = models.emplace_back(Model::random(layout, rank));
      model.views = model.views.select(held[rank]);
      contributions.push_back({&model.views, weights.emplace_back(0.3 + rank)});
    }
    const Combination mean(layout, contributions, nullptr, Combination::Mode::kMean);
    const Model expected = Model::random(layout, 99);  // which the last tensor keeps
    apply(mean, {}, nullptr, {&expected.views});

    ranks.run([&](uint32_t rank, const Call& call) {
      const Model target = Model::random(layout, 99);
      const Reduced result =
          reduce(call, models[rank].views, target.views, {.weight = weights[rank]}).value();
      EXPECT_EQ(result.weights, weights);
      EXPECT_EQ(result.indices, mean.indices());
      EXPECT_TRUE(target.same_bits(expected)) << "rank " << rank;
    });
  }
}

TEST_P(Collectives, TellEveryRankWhoseValuesAreNotFinite) {
  const uint32_t culprit = ranks.size() - 1;
  for (const auto& layout : layouts()) {
    ranks.run([&](uint32_t rank, const Call& call) {
      const Model source(layout), target(layout);
      const size_t last = (*layout)[1].count - 1;
      put(DType::kFloat64, source.views.data[4], 0, INFINITY);  // which a buffer may hold
      for (bool hierarchical : {false, true}) {
        const ReduceOptions options{.hierarchical = hierarchical, .check = true};
        put(DType::kBFloat16, source.views.data[1], last, 0);
        EXPECT_EQ(reduce(call, source.views, target.views, options).value().refused, std::nullopt);
        if (rank == culprit) put(DType::kBFloat16, source.views.data[1], last, NAN);
        EXPECT_EQ(reduce(call, source.views, target.views, options).value().refused,
                  std::pair(culprit, 1u));
      }
    });
  }
}

// Whether a value is checked as it is sent or as it is reduced depends on whose slice it is in.
TEST_P(Collectives, FindOneInfinityWhereverItIs) {
  const auto layout = layout_of({{DType::kFloat32, 20001}, {DType::kBFloat16, 3001}});
  ranks.run([&](uint32_t rank, const Call& call) {
    std::minstd_rand generator;  // the same on every rank
    for (int turn = 0; turn < 60; ++turn) {
      const uint32_t culprit = generator() % ranks.size(), index = generator() % 4 == 0;
      const size_t at = generator() % (*layout)[index].count;
      const bool in_place = generator() % 2, weightless = generator() % 3 == 0;
      // An infinity that leaves no trace in a minimum.
      const ReduceOptions options{.op = generator() % 3 ? Op::kMean : Op::kMin,
                                  .weight = rank == culprit && weightless ? 0.0 : 1.0,
                                  .check = true};
      const Model source(layout), target(layout);
      if (rank == culprit) put((*layout)[index].dtype, source.views.data[index], at, INFINITY);
      EXPECT_EQ(reduce(call, source.views, (in_place ? source : target).views, options)->refused,
                std::pair(culprit, index))
          << "turn " << turn;
    }
  });
}

TEST_P(Collectives, BlameNoRankForASumThatOverflows) {
  const auto layout = layout_of({{DType::kFloat32, 20001}});
  ranks.run([&](uint32_t, const Call& call) {
    const Model source(layout, {Values(20001, 0x1p127)}), target(layout);
    const ReduceOptions options{.op = Op::kSum, .check = true};
    EXPECT_EQ(reduce(call, source.views, target.views, options)->refused, std::nullopt);
    EXPECT_EQ(target[0], Values(20001, ranks.size() > 1 ? INFINITY : 0x1p127));
  });
}

TEST_P(Collectives, BroadcastFromEveryRoot) {
  for (const auto& layout : layouts()) {
    std::vector<Model> originals;
    for (uint32_t rank = 0; rank < ranks.size(); ++rank)
      originals.push_back(Model::random(layout, rank));
    ranks.run([&](uint32_t rank, const Call& call) {
      const Model model(layout);
      for (uint32_t root = 0; root < ranks.size(); ++root) {
        scan(originals[rank].views, &model.views, false);
        EXPECT_TRUE(broadcast(call, model.views, root));
        EXPECT_TRUE(model.same_bits(originals[root])) << "from " << root << " to " << rank;
      }
    });
  }
}

TEST_P(Collectives, GatherMessagesOfAnyLengths) {
  std::minstd_rand generator;
  std::vector<std::string> messages;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    std::string& message = messages.emplace_back((rank + 2) % 3 * (Ranks::kSlotBytes + rank), ' ');
    for (char& each : message) each = generator();
  }
  ranks.run([&](uint32_t rank, const Call& call) {
    const Bytes message = std::as_bytes(std::span(messages[rank]));
    EXPECT_TRUE(all_gather(call, message, SIZE_MAX) == messages);
    EXPECT_THROW(all_gather(call, message, 10), std::length_error);
  });
}

TEST_P(Collectives, WriteNothingAndStayUsableWhenRanksDisagree) {
  if (ranks.size() == 1) return;
  for (const auto& layout : layouts()) {
    ranks.run([&](uint32_t rank, const Call& call) {
      const Model model = Model::random(layout, rank);
      if (rank == 1) {
        EXPECT_FALSE(broadcast({call.exchange, call.network, 7}, model.views, 1));
      } else {
        EXPECT_FALSE(reduce(call, model.views, model.views, {}));
      }
      EXPECT_TRUE(model.same_bits(Model::random(layout, rank)));
      EXPECT_TRUE(broadcast(call, model.views, 0));
      EXPECT_TRUE(model.same_bits(Model::random(layout, 0)));
    });
  }
}

// A rank that is one call ahead of a peer must not overwrite what that peer is still reading.
TEST_P(Collectives, KeepCallsApartThatFollowEachOtherClosely) {
  const double size = ranks.size();
  const auto small = layout_of({{DType::kFloat64, 8}}),
             large = layout_of({{DType::kFloat64, 1500}});
  ranks.run([&](uint32_t rank, const Call& call) {
    for (int turn = 0; turn < 100; ++turn) {
      const auto& layout = turn % 3 ? small : large;
      const size_t count = (*layout)[0].count;
      const Model model(layout, {Values(count, turn + rank)});
      const uint32_t root = turn % ranks.size();
      if (turn % 4 == 1) {
        broadcast(call, model.views, root);
        EXPECT_TRUE(model[0] == Values(count, turn + root)) << turn;
      } else {
        reduce(call, model.views, model.views, {.op = Op::kSum, .hierarchical = turn % 5 == 0});
        EXPECT_TRUE(model[0] == Values(count, size * turn + size * (size - 1) / 2)) << turn;
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Collectives,
                         testing::Values(Hosts{0}, Hosts{0, 0}, Hosts{0, 0, 0}, Hosts{0, 1, 2},
                                         Hosts{0, 1, 0, 1}, Hosts{0, 0, 1, 0, 1}),
                         [](const auto& each) {
                           std::string name = "Hosts";
                           for (uint32_t host : each.param) name += std::to_string(host);
                           return name;
                         });

// Network::check hears of a late rank only from a rank that has slept on the futex.
TEST(Exchange, SleepsUntilALateRankComesAndNamesIt) {
  Ranks ranks({0, 0, 0});
  std::latch both_slept(2);
  bool slept[2] = {};
  ranks.on_check = [&](uint32_t rank, const std::vector<uint32_t>& awaited) {
    if (rank == 2 || awaited != Team{2} || std::exchange(slept[rank], true)) return;
    both_slept.count_down();
  };
  ranks.run([&](uint32_t rank, const Call& call) {
    if (rank == 2) both_slept.wait();
    const std::string own(1, 'a' + rank);
    EXPECT_EQ(all_gather(call, std::as_bytes(std::span(own)), 1),
              (std::vector<std::string>{"a", "b", "c"}));
  });
}

TEST(Exchange, StopsWaitingWhenTheNetworkGivesUp) {
  Ranks ranks({0, 0});
  ranks.on_check = [](uint32_t, const std::vector<uint32_t>&) { throw std::runtime_error("dead"); };
  ranks.run([](uint32_t rank, const Call& call) {
    if (rank == 1) return;
    EXPECT_THROW(all_gather(call, {}, 0), std::runtime_error);
  });
}

TEST(Exchange, RefusesMailboxesThatDoNotFit) {
  const auto mailbox = Region::allocate(Exchange::mailbox_bytes(2, 128));
  EXPECT_NO_THROW(Exchange(0, {mailbox, nullptr}, {0, 1}, 128));
  EXPECT_THROW(Exchange(0, {mailbox, nullptr}, {0, 1}, 256), std::invalid_argument);
  EXPECT_THROW(Exchange(1, {mailbox, nullptr}, {0, 1}, 128), std::invalid_argument);
  EXPECT_THROW(Exchange(0, {mailbox, mailbox}, {0, 1}, 128), std::invalid_argument);
  EXPECT_THROW(Exchange(0, {mailbox, nullptr}, {0, 2}, 128), std::invalid_argument);
}

}  // namespace
}  // namespace gradpool
