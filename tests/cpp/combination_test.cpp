// The rules of a round's mean, for contributions held to the end and for those added on arrival.
#include "step/combination.h"

#include <cmath>
#include <stdexcept>

#include "step/step.h"
#include "support.h"

namespace gradpool {
namespace {

struct Given {
  std::vector<Values> tensors;
  double weight = 1, damping = 1;
};

constexpr double kBefore = 8;

class Mean : public testing::TestWithParam<bool> {
 protected:
  // Combines into a model that holds kBefore everywhere.
  Model combine(const std::vector<Given>& given, bool parameters = false) {
    std::vector<Model> models;
    models.reserve(given.size());
    std::vector<Contribution> contributions;
    accumulator.clear();
    for (const Given& each : given) {
      const Contribution contribution{&models.emplace_back(layout, each.tensors).views, each.weight,
                                      each.damping};
      GetParam() ? accumulator.add(contribution) : contributions.push_back(contribution);
    }
    Model result(layout, std::vector<Values>(4, {kBefore, kBefore}));
    OptimizerState state(layout);
    apply(Combination(layout, contributions, &accumulator, Combination::Mode::kMean),
          {nullptr, &state, parameters, {}}, &result.views, {&result.views});
    return result;
  }

  // A parameter, a float buffer, an integer buffer and a half-precision parameter.
  const std::shared_ptr<const Layout> layout = layout_of(
      {{DType::kFloat32, 2}, {DType::kFloat32, 2, true}, {DType::kInt64, 2}, {DType::kFloat16, 2}});
  Accumulator accumulator{layout};
};

TEST_P(Mean, OfSmallIntegersIsExact) {
  EXPECT_EQ(combine({{{{1, 2}}}, {{{3, 4}}}, {{{5, 6}}}})[0], (Values{3, 4}));
  EXPECT_EQ(combine({{{{2, 4}}, 100}, {{{4, 6}}, 300}})[0], (Values{3.5, 5.5}));
}

TEST_P(Mean, SurvivesHugeAndTinyWeights) {
  for (double unit : {0x1p1022, 0x1p200, 0x1p-200, 0x1p-1074}) {
    EXPECT_EQ(combine({{{{2, 4}}, unit}, {{{4, 6}}, 3 * unit}})[0], (Values{3.5, 5.5})) << unit;
  }
}

TEST_P(Mean, OfTheLargestFloatsDoesNotOverflow) {
  const Given large{{{0x1p127, -0x1p127}}};
  EXPECT_EQ(combine({large, large, large})[0], large.tensors[0]);
}

TEST_P(Mean, CountsAMissingGradientAsZeroAndLeavesUnheldTensorsAlone) {
  const Model result = combine({{{{4, 8}}, 1}, {{{}, {1, 2}}, 3}});
  EXPECT_EQ(result[0], (Values{1, 2}));
  EXPECT_EQ(result[3], (Values{kBefore, kBefore}));
}

TEST_P(Mean, OfABufferIsUndampedAndOverThoseWhoHoldIt) {
  const Model result =
      combine({{{{}, {2, INFINITY}}, 1, 0.5}, {{{1, 1}}, 10}, {{{}, {6, 1}}, 3, 0.25}});
  EXPECT_EQ(result[1], (Values{5, INFINITY}));
}

TEST_P(Mean, IgnoresAnInfinityWithoutWeight) {
  EXPECT_EQ(combine({{{{}, {INFINITY, 1}}, 0}, {{{}, {2, 3}}, 1}})[1], (Values{2, 3}));
}

TEST_P(Mean, KeepsAnInfinityOfVanishingWeight) {
  const Given faint{{{}, {-INFINITY, 1}}, 1e-60}, strong{{{}, {2, 3}}, 1};
  EXPECT_EQ(combine({faint, strong})[1], (Values{-INFINITY, 3}));
  EXPECT_EQ(combine({strong, faint})[1], (Values{-INFINITY, 3}));
}

TEST_P(Mean, OfIntegersIsTheMaximum) {
  EXPECT_EQ(combine({{{{}, {}, {-5, 3}}, 0}, {{{}, {}, {-7, 4}}, 2}})[2], (Values{-5, 4}));
}

TEST_P(Mean, WithoutAnyWeightChangesNothing) {
  EXPECT_TRUE(combine({{{{1, 2}, {3, 4}, {50, 60}}, 0}}).same_bits(combine({})));
}

TEST_P(Mean, DampsGradientsTowardsZeroAndParametersTowardsTheCurrentOnes) {
  const std::vector<Given> given = {{{{4, 0}}, 1, 0.5}, {{{2, 2}}, 1}};
  EXPECT_EQ(combine(given)[0], (Values{2, 1}));
  EXPECT_EQ(combine(given, true)[0], (Values{4, 3}));
}

TEST_P(Mean, OfHalvesIsSummedInFloat32) {
  std::vector<Given> given(64, {{{}, {}, {}, {1, 65504}}});
  given[0].tensors[3][0] = 4096;  // float16 cannot add 1 to it
  EXPECT_EQ(combine(given)[3], (Values{65, 65504}));
}

TEST_P(Mean, ForgetsTheRoundBefore) {
  combine({{{{9, 9}, {9, 9}, {9, 9}}, 5, 0.5}});
  const Model result = combine({{{{1, 2}, {}, {3, 4}}}}, true);
  EXPECT_EQ(result[0], (Values{1, 2}));
  EXPECT_EQ(result[1], (Values{kBefore, kBefore}));
  EXPECT_EQ(result[2], (Values{3, 4}));
}

TEST_P(Mean, RefusesBadWeights) {
  for (double bad : {-1.f, NAN, INFINITY}) {
    EXPECT_THROW(combine({{{{1, 2}}, bad}}), std::invalid_argument);
    EXPECT_THROW(combine({{{{1, 2}}, 1, bad}}), std::invalid_argument);
  }
}

INSTANTIATE_TEST_SUITE_P(, Mean, testing::Bool(),
                         [](const auto& each) { return each.param ? "OnArrival" : "Held"; });

TEST(Combination, SumsParametersButStillAveragesBuffers) {
  const auto layout = layout_of({{DType::kFloat64, 1}, {DType::kFloat64, 1, true}});
  const Model a(layout, {{1}, {1}}), b(layout, {{5}, {5}}), sum(layout);
  apply(Combination(layout, {{&a.views}, {&b.views}}, nullptr, Combination::Mode::kSum), {},
        nullptr, {&sum.views});
  EXPECT_EQ(sum[0], Values{6});
  EXPECT_EQ(sum[1], Values{3});
}

TEST(Combination, TrimsAmongThoseWhoHoldATensorUnlessItIsAGradient) {
  const auto layout =
      layout_of({{DType::kFloat32, 1}, {DType::kFloat32, 1, true}, {DType::kInt64, 1}});
  const Model a(layout, {{2}, {2}, {2}}), b(layout, {{6}, {6}, {6}}), neither(layout, {});
  for (bool parameters : {false, true}) {
    const Model result(layout, {{10}, {10}, {10}});
    OptimizerState state(layout);
    apply(Combination(layout, {{&a.views, 0}, {&b.views, 9, 0.5}, {&neither.views}},
                      {0.5, parameters}),
          {nullptr, &state, parameters, {}}, &result.views, {&result.views});
    EXPECT_EQ(result[0], Values{parameters ? 5. : 2.});  // of 2 and 8; of 2, 3 and 0
    EXPECT_EQ(result[1], Values{4});
    EXPECT_EQ(result[2], Values{6});
  }
  EXPECT_THROW(Combination(layout, {{&a.views}}, {0.6}), std::invalid_argument);
}

TEST(Accumulator, DoesNotGrowAndIsUnchangedByARefusal) {
  const auto layout = layout_of({{DType::kBFloat16, 100}});
  const Model ones(layout, {Values(100, 1)}), mean(layout);
  const Model foreign(layout_of({{DType::kBFloat16, 101}}));
  Accumulator accumulator(layout);
  for (int i = 0; i < 50; ++i) accumulator.add({&ones.views});
  EXPECT_THROW(accumulator.add({&foreign.views}), std::invalid_argument);
  EXPECT_EQ(accumulator.resident_bytes(), 400u);
  apply(Combination(layout, {}, &accumulator, Combination::Mode::kMean), {}, nullptr,
        {&mean.views});
  EXPECT_TRUE(mean.same_bits(ones));
}

}  // namespace
}  // namespace gradpool
