#include "compression/codec.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <vector>

namespace gradpool {
namespace {

using Kind = Codec::Kind;

// One float32 tensor in a vector of exactly its size, so that the sanitizers see any overrun.
struct Flat {
  Flat(std::shared_ptr<const Layout> layout, std::vector<float> initial)
      : values(std::move(initial)),
        views{std::move(layout), {0}, {reinterpret_cast<std::byte*>(values.data())}} {}

  std::vector<float> values;
  Views views;
};

std::shared_ptr<const Layout> layout_of(size_t count) {
  return std::make_shared<Layout>(std::vector<Tensor>{{DType::kFloat32, count}});
}

std::vector<float> normal(size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

TEST(Codec, WhatIsDecodedPlusTheResidualIsWhatWasGivenAndOwed) {
  std::mt19937 random(0);
  for (Kind kind : {Kind::kFloat16, Kind::kBFloat16, Kind::kInt8, Kind::kTopK}) {
    for (size_t count : {0, 1, 2, 255, 256, 257, 1023, 1025, 70'001, 300'007}) {
      const auto layout = layout_of(count);
      const Codec codec(kind, 0.3);
      Flat given(layout, normal(count, random)), before(layout, normal(count, random));
      Flat after(layout, normal(count, random)), decoded(layout, normal(count, random));
      std::vector<std::byte> payload(codec.bytes(*layout, {0}) + 1);
      const Codec::Residual residual{&before.views, &after.views};
      codec.encode(given.views, &residual, payload.data() + 1);
      ASSERT_TRUE(codec.decode(payload.data() + 1, decoded.views));

      float least_sent = INFINITY, most_owed = 0;
      size_t sent = 0;
      for (size_t i = 0; i < count; ++i) {
        ASSERT_EQ(after.values[i], given.values[i] + before.values[i] - decoded.values[i]);
        most_owed = std::max(most_owed, std::abs(after.values[i]));
        if (decoded.values[i] == 0) continue;
        least_sent = std::min(least_sent, std::abs(decoded.values[i]));
        ++sent;
      }
      if (kind == Kind::kTopK) {
        EXPECT_EQ(sent, std::ceil(0.3 * count));
        EXPECT_LE(most_owed, least_sent);
      } else {
        EXPECT_LT(most_owed, 0.04);  // half a step of the coarsest, at magnitudes below 8
      }
    }
  }
}

TEST(Codec, TheResidualStaysFiniteAndForgetsSpikesOnlyIfAsked) {
  const auto layout = layout_of(3);
  const auto owed = [&](Kind kind, std::vector<float> values, double spike) {
    const Codec codec(kind, 0.3);
    Flat given(layout, values), before(layout, values), after(layout, values);
    std::vector<std::byte> payload(codec.bytes(*layout, {0}));
    const Codec::Residual residual{&before.views, &after.views, spike};
    codec.encode(given.views, &residual, payload.data());
    return after.values;
  };
  constexpr float kMost = std::numeric_limits<float>::max();
  for (Kind kind : {Kind::kFloat16, Kind::kBFloat16, Kind::kInt8, Kind::kTopK}) {
    EXPECT_EQ(owed(kind, {3e38f, -3e38f, 0}, INFINITY), (std::vector<float>{kMost, -kMost, 0}));
  }
  EXPECT_EQ(owed(Kind::kFloat16, {1e5, 4e4, 0}, INFINITY), (std::vector<float>{134496, 14496, 0}));
  EXPECT_EQ(owed(Kind::kFloat16, {1e5, 4e4, 0}, 1e9), (std::vector<float>{0, 14496, 0}));
  EXPECT_EQ(owed(Kind::kTopK, {900, -800, 7}, 1000), (std::vector<float>{0, 0, 14}));
}

TEST(Codec, Int4OwesAtMostHalfALevel) {
  std::mt19937 random(0);
  const Codec codec(Kind::kInt4, 1);
  for (size_t count : {0, 1, 2, 63, 64, 65, 1025, 300'007}) {
    const auto layout = layout_of(count);
    Flat given(layout, normal(count, random)), before(layout, std::vector<float>(count));
    Flat after(layout, normal(count, random)), decoded(layout, normal(count, random));
    std::vector<std::byte> payload(codec.bytes(*layout, {0}));
    const Codec::Residual residual{&before.views, &after.views};
    codec.encode(given.views, &residual, payload.data());
    ASSERT_TRUE(codec.decode(payload.data(), decoded.views));
    for (size_t i = 0; i < count; ++i) {
      ASSERT_EQ(after.values[i], given.values[i] - decoded.values[i]);
      ASSERT_LT(std::abs(after.values[i]), 6.0 / 14);  // at magnitudes below 6
    }
  }
}

// An integer format, an element at a time, as codec.h describes it.
std::vector<std::byte> reference(const std::vector<float>& values, size_t bits, size_t block,
                                 std::vector<float>& decoded) {
  std::vector<std::byte> bytes;
  for (size_t begin = 0; begin < values.size(); begin += block) {
    const size_t end = std::min(begin + block, values.size());
    float scale = 0;
    for (size_t i = begin; i < end; ++i) scale = std::max(scale, std::abs(values[i]));
    scale /= bits == 8 ? 127 : 7;
    for (std::byte each : std::as_bytes(std::span(&scale, 1))) bytes.push_back(each);
    for (size_t i = begin; i < end; ++i) {
      const int level = std::lrint(values[i] / std::max(scale, std::numeric_limits<float>::min()));
      decoded.push_back(scale * level);
      if (bits == 4 && i % 2) {
        bytes.back() |= std::byte(level << 4);
      } else {
        bytes.push_back(std::byte(bits == 4 ? level & 0xf : level));
      }
    }
  }
  return bytes;
}

TEST(Quantizer, EveryBuildGivesTheReferencesBits) {
  std::mt19937 random(0);
  for (const IntegerEncoding& encoding : {kInt8Encoding, kInt4Encoding}) {
    for (size_t count = 0; count < 600; count += count < 130 ? 1 : 63) {
      for (float size : {0.f, 1e-42f, 1e-37f, 1.f, 1e37f}) {
        std::vector<float> values = normal(count, random), expected, decoded(count);
        for (float& value : values) value *= size;
        const std::vector<std::byte> bytes =
            reference(values, encoding.bits, encoding.block, expected);
        for (const Kernels* build : available_kernels()) {
          std::vector<std::byte> encoded(encoding.bytes(count));
          (build->*encoding.quantizer).encode(values.data(), count, encoded.data());
          (build->*encoding.quantizer).decode(encoded.data(), count, decoded.data());
          ASSERT_TRUE(encoded == bytes && decoded == expected)
              << build->name << ", " << encoding.bits << " bits, " << count << " of " << size;
        }
      }
    }
  }
}

TEST(Codec, RefusesPositionsOutOfOrderOrOutOfRange) {
  const Codec codec(Kind::kTopK, 0.5);
  Flat target(layout_of(4), std::vector<float>(4));
  const auto decodes = [&](uint32_t first, uint32_t second) {
    const uint32_t payload[] = {first, second, 0, 0};
    return codec.decode(reinterpret_cast<const std::byte*>(payload), target.views);
  };
  EXPECT_TRUE(decodes(0, 3));
  EXPECT_FALSE(decodes(2, 2));
  EXPECT_FALSE(decodes(3, 0));
  EXPECT_FALSE(decodes(0, 4));
  EXPECT_FALSE(decodes(0, UINT32_MAX));
}

}  // namespace
}  // namespace gradpool
