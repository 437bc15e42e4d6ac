// The fused pass of every instruction set, against the scalar reference.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <optional>
#include <stdexcept>

#include "reference.h"
#include "step/optimizer.h"
#include "support.h"

namespace gradpool {
namespace {

// A pass over random arrays, with every option that is not given drawn from the seed.
class Problem {
 public:
  Problem(DType dtype, size_t count, size_t term_count, const Rule* rule, unsigned seed,
          bool trims = false)
      : count_(count), generator_(seed) {
    aligned_ = coin();
    for (size_t k = 0; k < term_count; ++k) {
      const bool is_wide = k == 0 && !trims && coin();
      terms_.push_back({array(is_wide ? wide(dtype) : dtype, -2, 2), uniform(0, 1), is_wide});
    }
    pass.dtype = dtype;
    pass.terms = terms_.data();
    pass.term_count = term_count;
    pass.keep = coin() ? 0 : 0.3;
    pass.divisor = coin() ? 1 : 0.7;
    pass.clip = coin() ? 1 : 0.4;
    pass.clip_again = coin() ? 1 : 0.6;
    pass.towards = coin();
    pass.first_momentum = coin();
    pass.correction1 = 0.19;
    pass.correction2 = 0.044;
    pass.stream = coin();
    pass.wide_outputs = !rule && coin();

    void* const parameter = array(dtype, -2, 2);
    if (trims) make_trimmed();
    if (rule || pass.keep != 0 || pass.blends) pass.parameter = parameter;
    if (is_half(dtype) && coin()) pass.master = master_of(parameter);
    pass.rule = rule;
    for (int slot = 0; rule && slot < kStateSlots; ++slot) {
      // The last slot is RMSprop's mean, whose square must stay below the mean square.
      if (slots_of(*rule) >> slot & 1)
        pass.state[slot] = array(wide(dtype), 0.1, slot < 2 ? 1 : 0.2);
    }

    const DType written = pass.wide_outputs ? wide(dtype) : dtype;
    if (written == dtype && coin()) outputs_.push_back(parameter);
    if (term_count && terms_[0].data && terms_[0].wide == pass.wide_outputs && coin()) {
      outputs_.push_back(const_cast<void*>(terms_[0].data));
    }
    while (outputs_.empty() || coin()) outputs_.push_back(array(written, 0, 1));
    pass.outputs = outputs_.data();
    pass.output_count = outputs_.size();
    pass.cached_outputs = generator_() % outputs_.size();
    pass.checks = coin();
  }

  Pass pass;
  std::vector<Guarded> arrays;

 private:
  bool coin() { return generator_() & 1; }
  double uniform(double low, double high) { return low + (high - low) * generator_() / 0x1p32; }

  void* array(DType dtype, double low, double high) {
    const size_t size = item_size(dtype);
    const size_t shift = aligned_ ? generator_() % 3 * size : generator_() % kAlignment;
    void* data = arrays.emplace_back(count_ * size, shift).data();
    for (size_t i = 0; i < count_; ++i) put(dtype, data, i, uniform(low, high));
    return data;
  }

  // Leaves some terms undamped, and some missing.
  void make_trimmed() {
    for (Term& term : terms_) {
      if (coin()) term.coefficient = 1;
      if (generator_() % 8 == 0) term.data = nullptr;
    }
    pass.trims = true;
    pass.blends = coin();
    const size_t most = (terms_.size() - 1) / 2;
    pass.dropped = coin() ? most : generator_() % (most + 1);
    pass.workspace = workspace_.emplace(terms_.size() * kTrimRowBytes, 0).data();
  }

  // Half of its elements round to the parameter's, and the others are out of date.
  void* master_of(const void* parameter) {
    void* master = array(DType::kFloat32, -2, 2);
    for (size_t i = 0; i < count_; ++i) {
      if (coin()) set_element<float>(master, i, get(pass.dtype, parameter, i) * 1.0001);
    }
    return master;
  }

  size_t count_;
  std::mt19937 generator_;
  bool aligned_;
  std::vector<Term> terms_;
  std::vector<void*> outputs_;
  std::optional<Guarded> workspace_;
};

std::vector<Rule> rules_of(Optimizer optimizer) {
  std::vector<Rule> rules;
  for (int options = 0; options < 16; ++options) {
    Rule rule{.optimizer = optimizer, .lr = 0.1, .beta2 = 0.999, .eps = 1e-3};
    rule.weight_decay = options & 1 ? 0.01 : 0;
    rule.momentum = options & 2 ? 0.9 : 0;
    rule.nesterov = rule.centered = options & 4;
    rule.dampening = options & 8 ? 0.2 : 0;
    rule.beta1 = rule.alpha = options & 8 ? 0.3 : 0.9;  // on either side of lerp's switch
    rules.push_back(rule);
  }
  return rules;
}

class FusedPass : public EachBuild {
 protected:
  void expect_reference(size_t count, size_t term_count, const Rule* rule, bool trims = false) {
    for (DType dtype : kFloats) {
      const unsigned seed = ++seed_;
      const size_t begin = seed % 5 == 0 ? count / 3 : 0;
      const Problem actual(dtype, count, term_count, rule, seed, trims);
      const Problem expected(dtype, count, term_count, rule, seed, trims);
      const double squares = build().run(actual.pass, begin, count);
      const double expected_squares = reference_run(expected.pass, begin, count);
      ASSERT_TRUE(actual.arrays == expected.arrays)
          << "dtype " << int(dtype) << ", " << count << " elements, " << term_count
          << " terms, seed " << seed;
      ASSERT_NEAR(squares, rule ? expected_squares : 0, 1e-4 * expected_squares);
    }
  }

  void expect_optimizer(Optimizer optimizer) {
    for (const Rule& rule : rules_of(optimizer)) {
      for (size_t count : lengths()) {
        ASSERT_NO_FATAL_FAILURE(expect_reference(count, count % 7 == 2 ? 9 : 1 + count % 3, &rule));
      }
    }
  }

  // The elements of `source` times one, as dtype or as its wide type.
  void convert(DType dtype, const void* source, bool widen, void* target, size_t count) {
    const Term term{source, 1, !widen};
    build().run({.dtype = dtype,
                 .terms = &term,
                 .term_count = 1,
                 .outputs = &target,
                 .output_count = 1,
                 .wide_outputs = widen},
                0, count);
  }

  // The trimmed mean of some tensors, which are given by their values.
  Values trimmed(DType dtype, const std::vector<Values>& tensors, uint32_t dropped) {
    const auto layout = layout_of({{dtype, tensors[0].size()}});
    std::vector<Model> models;
    std::vector<Term> terms;
    for (const Values& values : tensors)
      terms.push_back({models.emplace_back(layout, std::vector(1, values)).views.data[0]});
    const Model result(layout);
    void* const output = result.views.data[0];
    const Guarded workspace(terms.size() * kTrimRowBytes, 0);
    build().run({.dtype = dtype,
                 .terms = terms.data(),
                 .term_count = terms.size(),
                 .trims = true,
                 .dropped = dropped,
                 .workspace = workspace.data(),
                 .outputs = &output,
                 .output_count = 1},
                0, tensors[0].size());
    return result[0];
  }

 private:
  unsigned seed_ = 0;
};

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

TEST_P(FusedPass, SumsAnyNumberOfTerms) {
  for (size_t terms : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 27}) {
    for (size_t count : lengths()) ASSERT_NO_FATAL_FAILURE(expect_reference(count, terms, nullptr));
  }
}

TEST_P(FusedPass, FindsOneResultThatIsNotFinite) {
  for (DType dtype : kFloats) {
    for (size_t count : lengths()) {
      const Guarded source(count * item_size(dtype), 0), target(count * item_size(dtype), 0);
      for (size_t i = 0; i < count; ++i) put(dtype, source.data(), i, -65000);
      const Term term{source.data()};
      void* const output = target.data();
      const auto finds = [&](bool checks) {
        const Pass pass{.dtype = dtype,
                        .terms = &term,
                        .term_count = 1,
                        .outputs = &output,
                        .output_count = 1,
                        .checks = checks};
        return build().run(pass, 0, count) != 0;
      };
      ASSERT_FALSE(finds(true)) << count;
      for (size_t i = 0; i < count; i += 1 + count / 100) {
        for (double bad : {NAN, INFINITY, -INFINITY}) {
          put(dtype, source.data(), i, bad);
          ASSERT_TRUE(finds(true)) << bad << " at " << i << " of " << count;
          ASSERT_FALSE(finds(false));
        }
        put(dtype, source.data(), i, 1);
      }
    }
  }
}

TEST_P(FusedPass, StepsSgd) { expect_optimizer(Optimizer::kSgd); }
TEST_P(FusedPass, StepsAdam) { expect_optimizer(Optimizer::kAdam); }
TEST_P(FusedPass, StepsAdamW) { expect_optimizer(Optimizer::kAdamW); }
TEST_P(FusedPass, StepsAdagrad) { expect_optimizer(Optimizer::kAdagrad); }
TEST_P(FusedPass, StepsRmsProp) { expect_optimizer(Optimizer::kRmsProp); }
TEST_P(FusedPass, StepsYogi) { expect_optimizer(Optimizer::kYogi); }

TEST_P(FusedPass, TrimsAnyNumberOfTerms) {
  for (size_t count : lengths())
    ASSERT_NO_FATAL_FAILURE(expect_reference(count, 1 + count % 9, nullptr, true));
  for (size_t terms = 10; terms < 70; ++terms)
    ASSERT_NO_FATAL_FAILURE(expect_reference(67, terms, nullptr, true));
  expect_reference(67, 1025, nullptr, true);
}

TEST_P(FusedPass, StepsOnATrimmedMean) {
  for (const Rule& rule : rules_of(Optimizer::kAdam))
    ASSERT_NO_FATAL_FAILURE(expect_reference(2100, 5, &rule, true));
}

// A network that sorts every sequence of zeros and ones sorts everything.
TEST_P(FusedPass, TrimsEverySequenceOfZerosAndOnes) {
  for (int terms = 1; terms <= 12; ++terms) {
    std::vector<Values> bits(terms, Values(1 << terms));
    for (int k = 0; k < terms; ++k) {
      for (int i = 0; i < 1 << terms; ++i) bits[k][i] = i >> k & 1;
    }
    for (int dropped = 0; 2 * dropped < terms; ++dropped) {
      const Values means = trimmed(DType::kFloat64, bits, dropped);
      const int kept = terms - 2 * dropped;
      for (int i = 0; i < 1 << terms; ++i) {
        const double ones = std::clamp(__builtin_popcount(i) - dropped, 0, kept);
        ASSERT_EQ(means[i], ones / kept) << terms << " terms, sequence " << i;
      }
    }
  }
}

TEST_P(FusedPass, SortsSignedZerosInfinitiesAndNans) {
  const Values ascending = {-INFINITY, -1, -0.0, 0.0, 1, INFINITY, -NAN};
  std::vector<Values> tensors(3);
  Values medians;
  for (size_t i = 0; i < 7 * 7 * 7; ++i) {
    size_t places[] = {i % 7, i / 7 % 7, i / 49};
    for (size_t k = 0; k < 3; ++k) tensors[k].push_back(ascending[places[k]]);
    std::ranges::sort(places);
    medians.push_back(ascending[places[1]]);
  }
  for (DType dtype : kFloats) {
    const Values actual = trimmed(dtype, tensors, 1);
    for (size_t i = 0; i < medians.size(); ++i) ASSERT_PRED2(same, actual[i], medians[i]) << i;
    const Values means =
        trimmed(dtype, {{-0.0, -0.0, -INFINITY, -INFINITY}, {-0.0, 0.0, 1, INFINITY}}, 0);
    const Values expected = {-0.0, 0.0, -INFINITY, NAN};
    for (size_t i = 0; i < expected.size(); ++i) ASSERT_PRED2(same, means[i], expected[i]) << i;
  }
}

TEST_P(FusedPass, TrimsEqualValuesToThatValueHoweverLargeOrSmall) {
  const auto expect = [&]<class T>(DType dtype, T ordinary) {
    using Limits = std::numeric_limits<T>;
    const Values values = {ordinary, Limits::max(), Limits::lowest(), Limits::denorm_min()};
    for (size_t terms : {2, 3, 7}) EXPECT_EQ(trimmed(dtype, std::vector(terms, values), 0), values);
  };
  expect(DType::kFloat32, 0.1f);
  expect(DType::kFloat64, 0.1);
  EXPECT_EQ(trimmed(DType::kFloat32, {{0x1p127}, {0x1.8p127}}, 0), Values{0x1.4p127});
}

TEST_P(FusedPass, SumsSquaresToTheBaselinesBits) {
  unsigned seed = 0;
  for (DType dtype : kFloats) {
    for (size_t terms : {0, 1, 3, 11}) {
      for (size_t count : lengths()) {
        Problem problem(dtype, count, terms, nullptr, ++seed);
        const size_t begin = seed % 2 * count / 3;
        const double squares = build().sum_squares(problem.pass, begin, count);
        ASSERT_TRUE(problem.arrays == Problem(dtype, count, terms, nullptr, seed).arrays);
        ASSERT_EQ(squares, available_kernels()[0]->sum_squares(problem.pass, begin, count));
        ASSERT_NEAR(squares, reference_run(problem.pass, begin, count), 1e-12 * squares);
      }
    }
  }
}

TEST_P(FusedPass, SumsSquaresPastTheRangeOfFloat32) {
  const float values[] = {0x3p100f, 0x4p100f};
  const Term term{values};
  EXPECT_EQ(build().sum_squares({.terms = &term, .term_count = 1}, 0, 2), 25 * 0x1p200);
}

TEST_P(FusedPass, WidensEveryHalfValue) {
  std::vector<uint16_t> halves(1 << 16);
  for (size_t i = 0; i < halves.size(); ++i) halves[i] = i;
  std::vector<float> floats(halves.size());
  for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    convert(dtype, halves.data(), true, floats.data(), halves.size());
    for (size_t i = 0; i < halves.size(); ++i) {
      ASSERT_PRED2(same, floats[i], get(dtype, halves.data(), i)) << "bits " << i;
    }
  }
}

TEST_P(FusedPass, RoundsToNearestEvenAroundEveryHalfValue) {
  for (DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    std::vector<float> floats = {65519.996f, 65520, 1e38f, 0x1.fep127f, 0x1.ffp127f, 0x1p-149f};
    floats.push_back(__builtin_bit_cast(float, 0x7f800001));  // a NaN whose payload is cut off
    floats.push_back(__builtin_bit_cast(float, 0x7fffffff));  // and one that rounding would carry
    for (uint32_t bits = 0; bits < 0xffff; ++bits) {
      const uint16_t pair[] = {uint16_t(bits), uint16_t(bits + 1)};
      const float value = get(dtype, pair, 0), tie = (value + get(dtype, pair, 1)) / 2;
      floats.insert(floats.end(),
                    {value, tie, std::nextafter(tie, 0.f), std::nextafter(tie, 2 * tie)});
    }
    std::vector<uint16_t> halves(floats.size());
    convert(dtype, floats.data(), false, halves.data(), floats.size());
    for (size_t i = 0; i < floats.size(); ++i) {
      uint16_t expected;
      put(dtype, &expected, 0, floats[i]);
      ASSERT_PRED2(same, get(dtype, halves.data(), i), get(dtype, &expected, 0)) << floats[i];
    }
  }
}

GRADPOOL_FOR_EACH_BUILD(FusedPass);

TEST(Dispatch, StartsWithTheWidestBuild) {
  EXPECT_STREQ(available_kernels().front()->name, "baseline");
  const char* emulated = std::getenv("GRADPOOL_EXPECTED_SIMD");
  EXPECT_STREQ(kernels().name, emulated ? emulated : available_kernels().back()->name);
}

TEST(Dispatch, SelectsByNameAndRefusesOthers) {
  for (const Kernels* build : available_kernels()) {
    select_kernels(build->name);
    EXPECT_THROW(select_kernels("mmx"), std::invalid_argument);
    EXPECT_EQ(&kernels(), build);
  }
}

}  // namespace
}  // namespace gradpool
