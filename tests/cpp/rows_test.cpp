#include "step/rows.h"

#include <algorithm>
#include <deque>
#include <stdexcept>

#include "support.h"

namespace gradpool {
namespace {

constexpr size_t kCount = 4001, kWidth = 7, kSkip = 3;  // cut in mid-row at both ends
constexpr int64_t kHeight = (kSkip + kCount + kWidth - 1) / kWidth;

// A few random rows, often with the cut ones among them, and the dense gradient that they mean.
struct Gradient {
  Gradient(const std::shared_ptr<const Layout>& layout, std::mt19937& random)
      : dense(layout), memory(kHeight * kWidth * sizeof(double)) {
    for (int64_t id = 0; id < kHeight; ++id) {
      if (random() % (id == 0 || id == kHeight - 1 ? 2 : 150) != 0) continue;
      for (size_t k = 0; k < kWidth; ++k) {
        const double value = static_cast<double>(random() % 17) - 8;
        put((*layout)[0].dtype, memory.data(), rows.ids.size() * kWidth + k, value);
        const size_t at = id * kWidth + k - kSkip;  // wraps before the tensor
        if (at < kCount) put((*layout)[0].dtype, dense.views.data[0], at, value);
      }
      rows.ids.push_back(id);
    }
    rows.values = memory.data();
  }

  Model dense;
  std::vector<std::byte> memory;
  RowGradient rows{{0, kWidth, kSkip, {}}};
};

// Adagrad's dense step changes nothing where the gradient is zero, so it is the reference. Pins are
// held for random spans, which leaves planes that lag by any number of commits.
void expect_dense_steps(DType dtype, std::optional<double> trim) {
  const auto layout = layout_of({{dtype, kCount}});
  const Model expected = Model::random(layout, 1);
  const Views nothing{layout, {}, {}};
  const Rules rules({{.optimizer = Optimizer::kAdagrad, .lr = 0.5, .eps = 1e-3}}, {});
  Store store(expected.views, 0, false);
  OptimizerState state(layout), expected_state(layout);
  std::deque<std::pair<Store::Pin, Values>> held;
  std::mt19937 random(2);
  for (int round = 0; round < 200; ++round) {
    std::deque<Gradient> gradients;
    std::vector<Contribution> dense;
    std::vector<RowContribution> sparse;
    for (int worker = 0; worker <= round % 3; ++worker) {
      const Gradient& each = gradients.emplace_back(layout, random);
      dense.push_back({&each.dense.views, 1.0 + worker});
      sparse.push_back({dense.back(), {}});
      if (random() % 30 == 0) continue;  // this one sends the table whole
      sparse.back() = {{&nothing, 1.0 + worker}, {each.rows}};
    }
    commit_rows(store, sparse, nullptr, {&rules, &state, false, {}}, trim);
    apply(trim ? Combination(layout, dense, {*trim})
               : Combination(layout, dense, nullptr, Combination::Mode::kMean),
          {&rules, &expected_state, false, {}}, &expected.views, {&expected.views});
    ASSERT_EQ(values_of(store.pin().views({0}), 0), expected[0]) << round;

    if (random() % 5 == 0) held.emplace_back(store.pin(), expected[0]);
    while (!held.empty() && random() % 4 == 0) {
      ASSERT_EQ(values_of(held.front().first.views({0}), 0), held.front().second);
      held.pop_front();
    }
    if (random() % 10 == 0) store.trim({});
  }
}

TEST(Rows, StepAsTheirDenseGradientsWouldAndLeavePinnedVersionsAlone) {
  for (DType dtype : kFloats) expect_dense_steps(dtype, std::nullopt);
}

TEST(Rows, CountAsZerosInAMedianWhereTheyAreMissing) {
  for (DType dtype : kFloats) expect_dense_steps(dtype, 0.5);
}

TEST(Rows, AreTakenInAnyOrderWithZerosOutsideTheTensor) {
  const Model table(layout_of({{DType::kFloat64, 4}}), {{1, 2, 3, 4}});
  Values out(8, -1);
  take_rows(table.views, {0, 2, 1, {2, 0, 1, 0}}, reinterpret_cast<std::byte*>(out.data()));
  EXPECT_EQ(out, (Values{4, 0, 0, 1, 2, 3, 0, 1}));
}

TEST(Rows, ByTheThousandAreSharedAmongThreads) {
  const Threads threads(3);
  const auto layout = layout_of({{DType::kFloat64, 100'000}});
  const Model zeros(layout);
  const Views nothing{layout, {}, {}};
  const Rules rules({{.optimizer = Optimizer::kSgd, .lr = 1}}, {});
  Store store(zeros.views, 0, false);
  OptimizerState state(layout);
  Values expected(100'000);
  std::mt19937 random(3);
  for (int round = 0; round < 4; ++round) {
    std::vector<int64_t> ids(1200);
    for (int64_t& id : ids) id = random() % expected.size();
    const auto [distinct, positions] = distinct_rows(ids);
    const Values values(distinct.begin(), distinct.end());
    for (int64_t id : distinct) expected[id] -= static_cast<double>(id);
    const RowGradient rows{{0, 1, 0, distinct}, reinterpret_cast<const std::byte*>(values.data())};
    commit_rows(store, {{{&nothing}, {rows}}}, nullptr, {&rules, &state, false, {}}, {});
    ASSERT_EQ(values_of(store.pin().views({0}), 0), expected);

    Values taken(ids.size());
    take_rows(store.pin().views({0}), {0, 1, 0, ids}, reinterpret_cast<std::byte*>(taken.data()));
    for (size_t i = 0; i < ids.size(); ++i) ASSERT_EQ(taken[i], expected[distinct[positions[i]]]);
  }
}

TEST(Rows, ThatAreOutOfRangeOrOutOfOrderChangeNothing) {
  const auto layout = layout_of({{DType::kFloat32, 8}});
  const Model model(layout);
  const Views nothing{layout, {}, {}};
  const Rules rules({{.optimizer = Optimizer::kSgd, .lr = 1}}, {});
  Store store(model.views, 0, false);
  OptimizerState state(layout);
  const RowSet bad[] = {{0, 2, 0, {-1}},   {0, 2, 0, {4}}, {0, 2, 0, {INT64_MAX}},
                        {0, 2, 0, {1, 1}}, {0, 0, 0, {0}}, {0, 2, 2, {0}},
                        {0, 2, 0, {2, 1}}, {1, 2, 0, {0}}, {0, SIZE_MAX, 9, {0}}};
  for (const RowSet& rows : bad) {
    EXPECT_THROW(commit_rows(store, {{{&nothing}, {{rows, model.views.data[0]}}}}, nullptr,
                             {&rules, &state, false, {}}, {}),
                 std::invalid_argument);
  }
  EXPECT_EQ(store.pin().version().number, 0u);
}

TEST(PatchLog, CopiesOnlyWhatThePlaneHasMissed) {
  const auto layout = layout_of({{DType::kUInt8, 4096}});
  std::vector<std::byte> first(4096), second(4096);
  PatchLog log;
  EXPECT_FALSE(log.prepare((*layout)[0], {0, first.data()}, {1, second.data()}, {{5, 2}}));
  std::ranges::fill(second, std::byte{1});
  EXPECT_TRUE(log.prepare((*layout)[0], {1, second.data()}, {0, first.data()}, {}));
  EXPECT_EQ(std::ranges::count(first, std::byte{1}), 2);
  EXPECT_EQ(first[6], std::byte{1});
}

}  // namespace
}  // namespace gradpool
