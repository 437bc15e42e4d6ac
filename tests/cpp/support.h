// What the core's tests share.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstring>
#include <memory>
#include <ostream>
#include <random>
#include <vector>

#include "kernels/dispatch.h"
#include "store/layout.h"
#include "store/views.h"

namespace gradpool {

inline constexpr DType kFloats[] = {DType::kFloat32, DType::kFloat64, DType::kFloat16,
                                    DType::kBFloat16};

using Values = std::vector<double>;

constexpr DType wide(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

template <class T>
T element(const void* array, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void set_element(void* array, size_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof(T));
}

// An element of a floating-point or int64 array. Half types are converted by their definition,
// with none of the kernels' tricks on bits.
double get(DType dtype, const void* array, size_t index);
void put(DType dtype, void* array, size_t index, double value);

// 0 to 65, and lengths around the kernels' block.
std::vector<size_t> lengths();

// Memory that starts `shift` bytes past a cache line, between guard bytes.
class Guarded {
 public:
  Guarded(size_t bytes, size_t shift);

  std::byte* data() const { return memory_.get() + start_; }

  // Compares the guards too.
  bool operator==(const Guarded& other) const;

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };
  size_t start_, size_;
  std::unique_ptr<std::byte, Free> memory_;
};

// A suite that runs once for each build of the kernels that this processor can run.
class EachBuild : public testing::TestWithParam<const Kernels*> {
 protected:
  const Kernels& build() const { return *GetParam(); }
};

#define GRADPOOL_FOR_EACH_BUILD(Suite)                                      \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(available_kernels()), \
                           [](const auto& each) { return each.param->name; })

std::shared_ptr<const Layout> layout_of(std::vector<Tensor> tensors);

// Tensors with memory of their own.
class Model {
 public:
  // Every tensor, as zeros.
  explicit Model(const std::shared_ptr<const Layout>& layout);
  // The tensors for which values are given: an empty entry is left out.
  Model(const std::shared_ptr<const Layout>& layout, const std::vector<Values>& values);
  static Model random(const std::shared_ptr<const Layout>& layout, unsigned seed);
  Model(Model&&) = default;

  Values operator[](uint32_t index) const;
  bool same_bits(const Model& other) const { return memory_ == other.memory_; }

  Views views;

 private:
  std::vector<std::byte> memory_;
};

Values values_of(const Views& views, uint32_t index);

// Sets the number of threads until the end of its scope.
class Threads {
 public:
  explicit Threads(size_t count);
  ~Threads();

 private:
  size_t before_;
};

}  // namespace gradpool
