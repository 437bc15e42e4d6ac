#include "support.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>

#include "kernels/pool.h"

namespace gradpool {
namespace {

struct HalfFormat {
  explicit HalfFormat(DType dtype)
      : fraction_bits(dtype == DType::kFloat16 ? 10 : 7),
        least_exponent(dtype == DType::kFloat16 ? -14 : -126),
        infinity(0x7fff >> fraction_bits << fraction_bits) {}

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7fff, one = 1 << fraction_bits;
    const int binade = std::max(magnitude / one - 1, 0);
    double value = std::ldexp(magnitude - binade * one, binade + least_exponent - fraction_bits);
    if (magnitude >= infinity) value = magnitude == infinity ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
  }

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    int magnitude = infinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), least_exponent);
      const int steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
      magnitude = std::min(((exponent - least_exponent) << fraction_bits) + steps, infinity);
    }
    return magnitude | (std::signbit(value) ? 0x8000 : 0);
  }

  int fraction_bits, least_exponent, infinity;
};

// AddressSanitizer guards the end of an allocation itself, and against reads too.
#if defined(__SANITIZE_ADDRESS__)
constexpr size_t kTrailingGuard = 0;
#else
constexpr size_t kTrailingGuard = 128;
#endif

}  // namespace

double get(DType dtype, const void* array, size_t index) {
  if (dtype == DType::kFloat32) return element<float>(array, index);
  if (dtype == DType::kFloat64) return element<double>(array, index);
  if (dtype == DType::kInt64) return element<int64_t>(array, index);
  return HalfFormat(dtype).decode(element<uint16_t>(array, index));
}

void put(DType dtype, void* array, size_t index, double value) {
  if (dtype == DType::kFloat32) return set_element<float>(array, index, value);
  if (dtype == DType::kFloat64) return set_element<double>(array, index, value);
  if (dtype == DType::kInt64) return set_element<int64_t>(array, index, value);
  set_element(array, index, HalfFormat(dtype).encode(value));
}

std::vector<size_t> lengths() {
  std::vector<size_t> all(66);
  std::iota(all.begin(), all.end(), 0);
  all.insert(all.end(), {2048, 2049, 6211});
  return all;
}

Guarded::Guarded(size_t bytes, size_t shift)
    : start_(kAlignment + shift),
      size_(start_ + bytes + kTrailingGuard),
      memory_(static_cast<std::byte*>(operator new(size_, std::align_val_t{kAlignment}))) {
  std::memset(memory_.get(), 0xa5, size_);
}

void Guarded::Free::operator()(std::byte* memory) const {
  operator delete(memory, std::align_val_t{kAlignment});
}

bool Guarded::operator==(const Guarded& other) const {
  return size_ == other.size_ && std::memcmp(memory_.get(), other.memory_.get(), size_) == 0;
}

std::shared_ptr<const Layout> layout_of(std::vector<Tensor> tensors) {
  return std::make_shared<Layout>(std::move(tensors));
}

Model::Model(const std::shared_ptr<const Layout>& layout) : memory_(layout->bytes()) {
  views = Views::packed(layout, layout->all(), memory_.data());
}

Model::Model(const std::shared_ptr<const Layout>& layout, const std::vector<Values>& values)
    : Model(layout) {
  std::vector<uint32_t> held;
  for (uint32_t index = 0; index < values.size(); ++index) {
    if (!values[index].empty()) held.push_back(index);
    for (size_t i = 0; i < values[index].size(); ++i) {
      put((*layout)[index].dtype, views.data[index], i, values[index][i]);
    }
  }
  views = views.select(held);
}

Model Model::random(const std::shared_ptr<const Layout>& layout, unsigned seed) {
  std::minstd_rand generator(seed + 1);
  Model model(layout);
  for (uint32_t index : layout->all()) {
    for (size_t i = 0; i < (*layout)[index].count; ++i) {
      put((*layout)[index].dtype, model.views.data[index], i, generator() / 3e8 - 3);
    }
  }
  return model;
}

Values Model::operator[](uint32_t index) const { return values_of(views, index); }

Values values_of(const Views& views, uint32_t index) {
  const Tensor& tensor = (*views.layout)[index];
  const std::byte* data = Cursor(views).at(index);
  Values values(tensor.count);
  for (size_t i = 0; i < tensor.count; ++i) values[i] = get(tensor.dtype, data, i);
  return values;
}

Threads::Threads(size_t count) : before_(num_threads()) { set_num_threads(count); }
Threads::~Threads() { set_num_threads(before_); }

}  // namespace gradpool
