// The folds and the checked copy of every instruction set, against plain loops.
#include <algorithm>
#include <cmath>
#include <functional>

#include "support.h"

namespace gradpool {
namespace {

using Fill = std::function<void(void* array, size_t index, uint64_t random)>;
using Merge = std::function<void(void* result, const void* other, size_t index)>;

class Folds : public EachBuild {
 protected:
  void expect_fold(Fold fold, DType dtype, const Fill& fill, const Merge& merge) {
    std::mt19937_64 generator;
    const size_t size = item_size(dtype);
    for (size_t count : lengths()) {
      std::vector<Guarded> inputs;
      std::vector<Term> terms;
      for (size_t k = 0; k <= count % 10; ++k) {
        terms.push_back({inputs.emplace_back(count * size, (count + k) % kAlignment).data()});
        for (size_t i = 0; i < count; ++i) fill(inputs[k].data(), i, generator());
      }
      const size_t begin = count % 2 * count / 3;
      const Guarded expected(count * size, count % kAlignment);
      std::memcpy(expected.data(), inputs[0].data(), count * size);
      for (const Term& term : terms) {
        for (size_t i = begin; &term != &terms[0] && i < count; ++i) {
          merge(expected.data(), term.data, i);
        }
      }
      build().fold(fold, dtype, terms.data(), terms.size(), inputs[0].data(), begin, count);
      ASSERT_TRUE(inputs[0] == expected)
          << "fold " << int(fold) << ", dtype " << int(dtype) << ", " << count << " elements";
    }
  }

  template <class T>
  void expect_integers(DType dtype) {
    const bool boolean = dtype == DType::kBool;
    const Fill fill = [=](void* array, size_t i, uint64_t random) {
      set_element<T>(array, i, boolean ? random & 1 : random);
    };
    for (Fold fold : {Fold::kSum, Fold::kMax, Fold::kMin}) {
      expect_fold(fold, dtype, fill, [=](void* result, const void* other, size_t i) {
        const T a = element<T>(result, i), b = element<T>(other, i);
        const T sum = boolean ? a || b : uint64_t(a) + uint64_t(b);
        const T extreme = fold == Fold::kMax ? std::max(a, b) : std::min(a, b);
        set_element(result, i, fold == Fold::kSum ? sum : extreme);
      });
    }
  }
};

TEST_P(Folds, FoldEveryIntegerType) {
  expect_integers<uint8_t>(DType::kBool);
  expect_integers<int8_t>(DType::kInt8);
  expect_integers<uint8_t>(DType::kUInt8);
  expect_integers<int16_t>(DType::kInt16);
  expect_integers<uint16_t>(DType::kUInt16);
  expect_integers<int32_t>(DType::kInt32);
  expect_integers<uint32_t>(DType::kUInt32);
  expect_integers<int64_t>(DType::kInt64);
  expect_integers<uint64_t>(DType::kUInt64);
}

TEST_P(Folds, PassInfinitiesAndNansThrough) {
  for (DType dtype : kFloats) {
    const Fill fill = [=](void* array, size_t i, uint64_t random) {
      const double special[] = {NAN, INFINITY, -INFINITY};
      put(dtype, array, i, random % 50 < 3 ? special[random % 50] : random % 1000 / 7.0 - 70);
    };
    for (Fold fold : {Fold::kMax, Fold::kMin}) {
      expect_fold(fold, dtype, fill, [=](void* result, const void* other, size_t i) {
        const double a = get(dtype, result, i), b = get(dtype, other, i);
        const double extreme = fold == Fold::kMax ? std::max(a, b) : std::min(a, b);
        put(dtype, result, i, std::isnan(a) || std::isnan(b) ? NAN : extreme);
      });
    }
  }
}

GRADPOOL_FOR_EACH_BUILD(Folds);

using Scan = EachBuild;

TEST_P(Scan, CopiesExactlyAtEveryAlignment) {
  for (DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kUInt8}) {
    for (size_t count : lengths()) {
      const size_t bytes = count * item_size(dtype);
      const Guarded source(bytes, count % 7);
      for (size_t i = 0; i < bytes; ++i) source.data()[i] = std::byte(i % 61);  // all finite
      for (size_t shift = 0; shift < kAlignment; ++shift) {
        for (bool stream : {false, true}) {
          const Guarded target(bytes, shift), expected(bytes, shift);
          std::memcpy(expected.data(), source.data(), bytes);
          const Check check = Check((shift + count) % 3);
          ASSERT_TRUE(build().scan(dtype, check, source.data(), target.data(), bytes, stream));
          ASSERT_TRUE(target == expected) << bytes << " bytes at " << shift;
        }
      }
    }
  }
}

TEST_P(Scan, RelaysExactlyAtEveryAlignment) {
  for (size_t count : lengths()) {
    const size_t bytes = count * 2;
    for (size_t shift = 0; shift < kAlignment; ++shift) {
      const Guarded source(bytes, count % 7), slot(bytes, 0), target(bytes, shift);
      const Guarded expected_slot(bytes, 0), expected_target(bytes, shift);
      for (size_t i = 0; i < bytes; ++i) {
        expected_slot.data()[i] = source.data()[i] = std::byte(i % 61);
        expected_target.data()[i] = slot.data()[i] = std::byte(255 - i % 59);  // with NaNs
      }
      ASSERT_TRUE(build().relay(DType::kFloat16, Check::kNonFinite, source.data(), slot.data(),
                                target.data(), bytes, (count + shift / 8) % 2));
      ASSERT_TRUE(slot == expected_slot) << bytes << " bytes at " << shift;
      ASSERT_TRUE(target == expected_target) << bytes << " bytes at " << shift;
    }
  }
}

TEST_P(Scan, FindsOneBadValueAnywhere) {
  for (DType dtype : kFloats) {
    for (size_t count : lengths()) {
      const size_t bytes = count * item_size(dtype);
      const Guarded source(bytes, count % 7), target(bytes, count * 5 % kAlignment), slot(bytes, 0);
      for (size_t i = 0; i < count; ++i) put(dtype, source.data(), i, -65000);
      for (size_t i = 0; i < count; i += 1 + count / 100) {
        for (double bad : {NAN, INFINITY, -INFINITY}) {
          put(dtype, source.data(), i, bad);
          for (int mode = 0; mode < 4; ++mode) {  // alone, copying, streaming, relaying
            const auto passes = [&](Check check) {
              if (mode == 3) {
                return build().relay(dtype, check, source.data(), slot.data(), target.data(), bytes,
                                     i % 2);
              }
              return build().scan(dtype, check, source.data(), mode ? target.data() : nullptr,
                                  bytes, mode == 2);
            };
            ASSERT_FALSE(passes(Check::kNonFinite)) << bad << " at " << i << " of " << count;
            ASSERT_EQ(passes(Check::kNan), !std::isnan(bad)) << i << " of " << count;
            ASSERT_TRUE(passes(Check::kNothing));
          }
        }
        put(dtype, source.data(), i, 1);
      }
    }
  }
}

TEST_P(Scan, JudgesEveryValueOfTheTopSixteenBits) {
  for (DType dtype : kFloats) {
    const size_t size = item_size(dtype);
    for (uint64_t top = 0; top < 1 << 16; ++top) {
      const uint64_t high = top << (8 * size - 16), low = (uint64_t{1} << (8 * size - 16)) - 1;
      for (uint64_t bits : {high, high | 1, high | low}) {
        const double value = get(dtype, &bits, 0);
        ASSERT_EQ(build().scan(dtype, Check::kNonFinite, &bits, nullptr, size, false),
                  std::isfinite(value));
        ASSERT_EQ(build().scan(dtype, Check::kNan, &bits, nullptr, size, false),
                  !std::isnan(value));
      }
    }
  }
}

TEST_P(Scan, NeverRefusesAnInteger) {
  const int32_t looks_like_nan = 0x7fc00000;
  EXPECT_TRUE(build().scan(DType::kInt32, Check::kNonFinite, &looks_like_nan, nullptr, 4, false));
}

GRADPOOL_FOR_EACH_BUILD(Scan);

}  // namespace
}  // namespace gradpool
