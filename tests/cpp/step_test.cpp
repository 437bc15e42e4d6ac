#include "step/step.h"

#include <cmath>
#include <stdexcept>

#include "support.h"

namespace gradpool {
namespace {

class Apply : public testing::Test {
 protected:
  double step(const Rules& rules, const std::vector<Values>& values,
              std::optional<double> clip = {}, bool parameters = false) {
    const Model given(layout, values);
    return apply(Combination(layout, {{&given.views}}, nullptr, Combination::Mode::kMean),
                 {&rules, &state, parameters, clip}, &model.views, {&model.views});
  }

  static Rules sgd(double lr, double momentum = 0) {
    return {{{.optimizer = Optimizer::kSgd, .lr = lr, .momentum = momentum}}, {}};
  }

  const std::shared_ptr<const Layout> layout = layout_of({{DType::kFloat32, 1},
                                                          {DType::kFloat64, 1},
                                                          {DType::kFloat32, 1, true},
                                                          {DType::kFloat16, 1}});
  const Model model{layout};
  OptimizerState state{layout};
};

TEST_F(Apply, ClipsByTheNormOfAllParametersAndNoBuffer) {
  EXPECT_EQ(step(sgd(1), {{3}, {4}, {100}}, 1.0), 5);
  EXPECT_FLOAT_EQ(model[0][0], -3 / 5.000001);
  EXPECT_DOUBLE_EQ(model[1][0], -4 / 5.000001);
  EXPECT_EQ(model[2][0], 100);
}

TEST_F(Apply, LeavesASmallGradientUnclipped) {
  step(sgd(1), {{3}, {4}}, 10.0);
  EXPECT_EQ(model[1][0], -4);
}

TEST_F(Apply, KeepsStateAndStepCountsForEachTensor) {
  step(sgd(1, 0.5), {{4}});
  step(sgd(1, 0.5), {{4}, {4}});
  EXPECT_EQ(model[0][0], -10);
  EXPECT_EQ(model[1][0], -4);
  EXPECT_EQ(state.record(0).steps, 2u);
  EXPECT_EQ(state.record(1).steps, 1u);
  EXPECT_EQ(state.resident_bytes(), 12u);
}

TEST_F(Apply, CorrectsAdamsBiasByEachTensorsOwnCount) {
  const Rules adam({{.optimizer = Optimizer::kAdam, .lr = 1, .beta1 = 0.9, .beta2 = 0.99}}, {});
  step(adam, {{7}});
  step(adam, {{7}, {7}});  // a constant gradient moves by lr a step
  EXPECT_NEAR(model[0][0], -2, 1e-6);
  EXPECT_NEAR(model[1][0], -1, 1e-12);
}

TEST_F(Apply, GivesEachGroupItsRule) {
  const Rule slow{.optimizer = Optimizer::kSgd, .lr = 1},
      fast{.optimizer = Optimizer::kSgd, .lr = 3};
  step(Rules({slow, fast}, {1, 0, 0, 0}), {{1}, {1}});
  EXPECT_EQ(model[0][0], -3);
  EXPECT_EQ(model[1][0], -1);
}

TEST_F(Apply, StepsTowardsContributedParameters) {
  step(sgd(0.25), {{8}}, {}, true);
  EXPECT_EQ(model[0][0], 2);
}

TEST_F(Apply, ClipsTheWayToContributedParameters) {
  step(sgd(1), {{10}, {10}}, {}, true);
  EXPECT_EQ(step(sgd(1), {{13}, {14}}, 1.0, true), 5);
  EXPECT_FLOAT_EQ(model[0][0], 10 + 3 / 5.000001);
}

TEST_F(Apply, MeasuresGradientsWhoseSquaresLeaveTheirType) {
  for (const std::optional<double> clip : {std::optional<double>(), std::optional(1.0)}) {
    for (double size : {0x1p120, 0x1p-140})
      EXPECT_EQ(step(sgd(0), {{3 * size}, {4 * size}}, clip), 5 * size);
    for (double size : {0x1p1000, 0x1p-1070}) EXPECT_EQ(step(sgd(0), {{0}, {-size}}, clip), size);
  }
}

TEST_F(Apply, AddsUpStepsTooSmallForAHalfType) {
  put(DType::kFloat16, model.views.data[3], 0, 2048);
  for (int i = 0; i < 8; ++i) step(sgd(0.25), {{}, {}, {}, {-1}});
  EXPECT_EQ(model[3][0], 2050);
}

TEST_F(Apply, ChangesNothingWhenItThrows) {
  step(sgd(1), {{}, {1}});
  const Rules adagrad({{.optimizer = Optimizer::kAdagrad, .lr = 1}}, {});
  EXPECT_THROW(step(adagrad, {{1}, {1}}), std::invalid_argument);
  const Rules too_few_groups({{.optimizer = Optimizer::kSgd, .lr = 1}}, {0});
  EXPECT_THROW(step(too_few_groups, {{1}}), std::invalid_argument);

  const Rules rules = sgd(1);
  const Model given(layout, {{1}, {1}}), incomplete(layout, {{0}});
  EXPECT_THROW(apply(Combination(layout, {{&given.views}}, nullptr, Combination::Mode::kMean),
                     {&rules, &state, false, {}}, &model.views, {&model.views, &incomplete.views}),
               std::invalid_argument);
  EXPECT_EQ(model[0][0], 0);
  EXPECT_EQ(model[1][0], -1);
  EXPECT_EQ(state.record(0).steps, 0u);
}

TEST(LargeStep, GivesTheSameBitsOnEveryBuildAndThreadCount) {
  const auto layout = layout_of({{DType::kFloat32, 1'100'003},
                                 {DType::kInt64, 70'001},
                                 {DType::kBFloat16, 33},
                                 {DType::kFloat64, 100'001}});
  const Model start = Model::random(layout, 0), a = Model::random(layout, 1),
              b = Model::random(layout, 2);
  const Rules rules(
      {{.optimizer = Optimizer::kAdamW, .lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8}}, {});
  const Combination mean(layout, {{&a.views, 1}, {&b.views, 2}}, nullptr, Combination::Mode::kMean);
  ASSERT_TRUE(worth_streaming(8 * layout->bytes()));

  const Model first(layout), other(layout);
  std::optional<double> first_norm;
  for (const Kernels* build : available_kernels()) {
    select_kernels(build->name);
    for (size_t count : {1, 3}) {
      const Threads threads(count);
      OptimizerState state(layout);
      const Model& result = first_norm ? other : first;
      const double norm = apply(mean, {&rules, &state, false, 1.0}, &start.views, {&result.views});
      if (!first_norm) first_norm = norm;
      EXPECT_EQ(norm, *first_norm) << build->name << " on " << count;
      EXPECT_TRUE(result.same_bits(first)) << build->name << " on " << count;
    }
  }

  // Adam's first step is lr against the gradient's sign.
  const Values before = start[0], after = first[0], x = a[0], y = b[0];
  for (size_t i = 0; i < before.size(); ++i) {
    const double gradient = (x[i] + 2 * y[i]) / 3 / *first_norm;
    if (std::abs(gradient) < 1e-5) continue;
    ASSERT_NEAR(after[i], before[i] - std::copysign(0.1, gradient), 2e-4) << i;
  }
}

TEST(LargeStep, TrimsToTheSameBitsOnEveryBuildAndThreadCount) {
  const auto layout = layout_of(
      {{DType::kFloat32, 300'003}, {DType::kFloat16, 33}, {DType::kFloat64, 10'001, true}});
  std::vector<Model> models;
  std::vector<Contribution> contributions;
  for (unsigned seed = 0; seed < 5; ++seed) models.push_back(Model::random(layout, seed));
  for (const Model& model : models) contributions.push_back({&model.views, 0, 0.9});
  const Combination trimmed(layout, contributions, {.fraction = 0.2, .parameters = true});
  const Rules rules(
      {{.optimizer = Optimizer::kYogi, .lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-3}}, {});

  const Model start = Model::random(layout, 9), first(layout), other(layout);
  const Model* result = &first;
  for (const Kernels* build : available_kernels()) {
    select_kernels(build->name);
    for (size_t count : {1, 3}) {
      const Threads threads(count);
      OptimizerState state(layout);
      apply(trimmed, {&rules, &state, true, 1.0}, &start.views, {&result->views});
      EXPECT_TRUE(result->same_bits(first)) << build->name << " on " << count;
      result = &other;
    }
  }
  EXPECT_NE(first[0], start[0]);
}

TEST(LargeScan, CopiesEverythingAndNamesTheFirstTensorRefused) {
  const Threads threads(3);
  constexpr size_t kCount = 1'500'001;
  const auto layout = layout_of(
      {{DType::kFloat32, kCount, true}, {DType::kFloat32, kCount}, {DType::kFloat32, kCount}});
  const Model source = Model::random(layout, 0), target(layout);
  put(DType::kFloat32, source.views.data[0], 5, INFINITY);  // which a buffer may hold
  EXPECT_EQ(scan(source.views, &target.views, true), std::nullopt);
  EXPECT_TRUE(target.same_bits(source));

  put(DType::kFloat32, source.views.data[2], 0, NAN);
  put(DType::kFloat32, source.views.data[1], kCount - 1, INFINITY);
  EXPECT_EQ(scan(source.views, nullptr, true), 1u);
  EXPECT_EQ(scan(source.views, &target.views, false), std::nullopt);
  EXPECT_TRUE(target.same_bits(source));
}

}  // namespace
}  // namespace gradpool
