// SparseLoCo's kernel and its blocks.
#include "kernels/sparse.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compression/formats.h"
#include "support.h"

namespace gradpool {
namespace {

// By sorting, as sparse.h describes it.
std::vector<uint16_t> reference(const std::vector<float>& values, size_t kept) {
  std::vector<uint16_t> positions(values.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::ranges::stable_sort(positions, {}, [&](uint16_t at) { return -std::abs(values[at]); });
  positions.resize(kept);
  std::erase_if(positions, [&](uint16_t at) { return values[at] == 0; });
  std::ranges::sort(positions);
  return positions;
}

TEST(SparseLoCo, EveryBuildSelectsAsTheReferenceDoes) {
  std::mt19937 random(0);
  const std::string before = kernels().name;
  for (int trial = 0; trial < 600; ++trial) {
    std::vector<float> values(trial % 2 ? kSparseBlock : 1 + random() % kSparseBlock);
    const size_t most = trial % 3 ? std::min<size_t>(values.size(), 100) : values.size();
    const size_t kept = 1 + random() % most;
    for (size_t i = 0; i < values.size(); ++i) {
      const float x = std::normal_distribution<float>()(random);
      const float kinds[] = {x,         std::round(x), x > 2.5f ? x : -0.f, x * 1e-42f,
                             x * 1e37f, -1.f,          i % 256 ? x : 9 * x};
      values[i] = kinds[trial % std::size(kinds)];
    }
    const std::vector<uint16_t> expected = reference(values, kept);
    for (const Kernels* build : available_kernels()) {
      select_kernels(build->name);
      std::vector<uint16_t> found(values.size());
      found.resize(sparse_kernels().largest(values.data(), values.size(), kept, found.data()));
      EXPECT_EQ(found, expected) << build->name << ", trial " << trial;
    }
  }
  select_kernels(before);
}

TEST(SparseLoCo, EachValueArrivesAsItsBinsMean) {
  const SparseLoCoEncoding format{0.03};
  std::vector<float> values(200, 0.5), decoded(200, 1), expected(200);
  const int positions[] = {0, 63, 64, 65, 130, 199};
  const float given[] = {1, 2, -3, 20, -10, -12}, means[] = {1.5, 1.5, -3, 20, -11, -11};
  for (int i = 0; i < 6; ++i) values[positions[i]] = given[i], expected[positions[i]] = means[i];
  std::vector<std::byte> block(format.bytes(200));
  format.encode(values.data(), 200, block.data());
  ASSERT_TRUE(format.decode(block.data(), 200, decoded.data()));
  EXPECT_EQ(decoded, expected);
  EXPECT_EQ(SparseLoCoEncoding{1.0 / 64}.bytes(kSparseBlock), 96);
}

// Under the sanitizers, since every vector has just its size.
TEST(SparseLoCo, MutatedBlocksAreDecodedOrRefused) {
  std::mt19937 random(0);
  int taken = 0, refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const SparseLoCoEncoding format{std::pow(0.5, random() % 9)};
    std::vector<float> values(1 + random() % (trial % 8 ? 200 : kSparseBlock));
    for (float& value : values) value = static_cast<float>(random() % 1000) - 500;
    std::vector<std::byte> block(format.bytes(values.size()));
    format.encode(values.data(), values.size(), block.data());
    for (int change = 0; change < 8; ++change) {
      block[random() % block.size()] = static_cast<std::byte>(random());
      ++(format.decode(block.data(), values.size(), values.data()) ? taken : refused);
    }
  }
  EXPECT_GT(taken, 1000);
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace gradpool
