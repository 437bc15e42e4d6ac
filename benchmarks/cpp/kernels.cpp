// Each kernel on one thread, for every build this processor runs, beside memcpy. The rate counts
// every byte read and every byte written.
#include <benchmark/benchmark.h>

#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "compression/formats.h"
#include "kernels/dispatch.h"
#include "step/optimizer.h"
#include "store/layout.h"
#include "store/region.h"

namespace gradpool {
namespace {

constexpr size_t kInCache = 32 << 10, kInMemory = 100'000'000;  // bytes in each array

// Arrays of small normal numbers, whichever floating-point type they are read as.
class Arrays {
 public:
  void* add(size_t bytes) {
    std::byte* data = regions_.emplace_back(Region::allocate(bytes))->data();
    std::memset(data, 0x3c, bytes);
    return data;
  }

 private:
  std::vector<std::shared_ptr<Region>> regions_;
};

template <class Body>
void measure(benchmark::State& state, size_t bytes_moved, Body body) {
  for (auto _ : state) {
    body();
    benchmark::ClobberMemory();
  }
  state.counters["GB"] =
      benchmark::Counter(bytes_moved / 1e9, benchmark::Counter::kIsIterationInvariantRate);
}

void plain_copy(benchmark::State& state) {
  const size_t bytes = state.range(0);
  Arrays arrays;
  void *source = arrays.add(bytes), *target = arrays.add(bytes);
  measure(state, 2 * bytes, [&] { std::memcpy(target, source, bytes); });
}

void check(benchmark::State& state, const Kernels* build, bool copies) {
  const size_t bytes = state.range(0), moved = copies ? 2 * bytes : bytes;
  Arrays arrays;
  void *source = arrays.add(bytes), *target = copies ? arrays.add(bytes) : nullptr;
  const bool stream = copies && worth_streaming(moved);
  measure(state, moved,
          [&] { build->scan(DType::kFloat32, Check::kNonFinite, source, target, bytes, stream); });
}

std::vector<Term> terms_of(Arrays& arrays, size_t count, size_t bytes) {
  std::vector<Term> terms(count);
  for (Term& term : terms) term = {arrays.add(bytes), 1.0 / count};
  return terms;
}

void norm(benchmark::State& state, const Kernels* build) {
  const size_t bytes = state.range(0);
  Arrays arrays;
  const std::vector<Term> terms = terms_of(arrays, 1, bytes);
  const Pass pass{.terms = terms.data(), .term_count = 1};
  measure(state, bytes, [&] { build->sum_squares(pass, 0, bytes / 4); });
}

void maximum(benchmark::State& state, const Kernels* build) {
  const size_t bytes = state.range(0);
  Arrays arrays;
  const std::vector<Term> terms = terms_of(arrays, 2, bytes);
  void* output = arrays.add(bytes);
  measure(state, 3 * bytes,
          [&] { build->fold(Fold::kMax, DType::kInt64, terms.data(), 2, output, 0, bytes / 8); });
}

void quantize(benchmark::State& state, const Kernels* build, IntegerEncoding encoding,
              bool encodes) {
  const size_t bytes = state.range(0), count = bytes / 4;
  Arrays arrays;
  auto* const values = static_cast<float*>(arrays.add(bytes));
  auto* const encoded = static_cast<std::byte*>(arrays.add(encoding.bytes(count)));
  const Quantizer& quantizer = build->*encoding.quantizer;
  measure(state, bytes + encoding.bytes(count), [&] {
    encodes ? quantizer.encode(values, count, encoded) : quantizer.decode(encoded, count, values);
  });
}

// A fused pass to measure.
struct Fused {
  const char* name;
  DType dtype;
  size_t term_count;
  Optimizer optimizer = Optimizer::kNone;
  bool in_place = false;
  uint32_t dropped = 0;  // at each end, which makes it a trimmed mean
};

constexpr Fused kFused[] = {
    {"mean_of_2", DType::kFloat32, 2},
    {"mean_of_8", DType::kFloat32, 8},
    {"mean_of_20", DType::kFloat32, 20},
    {"mean_of_8_float64", DType::kFloat64, 8},
    {"mean_of_8_float16", DType::kFloat16, 8},
    {"mean_of_8_bfloat16", DType::kBFloat16, 8},
    {"median_of_8", DType::kFloat32, 8, Optimizer::kNone, false, 3},
    {"median_of_20", DType::kFloat32, 20, Optimizer::kNone, false, 9},
    {"median_of_8_float64", DType::kFloat64, 8, Optimizer::kNone, false, 3},
    {"median_of_8_bfloat16", DType::kBFloat16, 8, Optimizer::kNone, false, 3},
    {"trimmed_mean_of_8", DType::kFloat32, 8, Optimizer::kNone, false, 1},
    {"momentum_sgd", DType::kFloat32, 1, Optimizer::kSgd},
    {"adam_in_place", DType::kFloat32, 1, Optimizer::kAdam, true},
    {"adam_of_4_in_place", DType::kFloat32, 4, Optimizer::kAdam, true},
    {"adamw_bfloat16", DType::kBFloat16, 1, Optimizer::kAdamW},
    {"adagrad", DType::kFloat32, 1, Optimizer::kAdagrad},
    {"rmsprop", DType::kFloat32, 1, Optimizer::kRmsProp},
    {"yogi", DType::kFloat32, 1, Optimizer::kYogi},
};

void fused(benchmark::State& state, const Kernels* build, const Fused& work) {
  const size_t bytes = state.range(0), count = bytes / item_size(work.dtype);
  const size_t wide_bytes = count * wide_size(work.dtype);
  Arrays arrays;
  std::vector<Term> terms = terms_of(arrays, work.term_count, bytes);
  void* const output = arrays.add(bytes);
  size_t moved = (terms.size() + 1) * bytes;
  Pass pass{.dtype = work.dtype,
            .terms = terms.data(),
            .term_count = terms.size(),
            .outputs = &output,
            .output_count = 1};
  if (work.dropped) {
    for (Term& term : terms) term.coefficient = 1;
    pass.trims = true;
    pass.dropped = work.dropped;
    pass.workspace = arrays.add(terms.size() * kTrimRowBytes);
  }

  const Rule rule{.optimizer = work.optimizer,
                  .lr = 1e-6,
                  .momentum = 0.9,
                  .beta1 = 0.9,
                  .beta2 = 0.999,
                  .eps = 1e-8,
                  .alpha = 0.99};
  if (work.optimizer != Optimizer::kNone) {
    pass.rule = &rule;
    pass.parameter = work.in_place ? output : arrays.add(bytes);
    moved += bytes;
    const auto updated_array = [&] {
      moved += 2 * wide_bytes;
      return arrays.add(wide_bytes);
    };
    for (int slot = 0; slot < kStateSlots; ++slot) {
      if (slots_of(rule) >> slot & 1) pass.state[slot] = updated_array();
    }
    if (is_half(work.dtype)) pass.master = updated_array();
  }
  pass.stream = worth_streaming(moved);
  measure(state, moved, [&] { build->run(pass, 0, count); });
}

template <class... Arguments>
void add(const std::string& name, Arguments... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)
      ->Arg(kInCache)
      ->Arg(kInMemory)
      ->MinTime(0.2)
      ->Unit(benchmark::kMicrosecond);
}

template <class Function, class... Arguments>
void add_each_build(const std::string& name, Function function, Arguments... arguments) {
  for (const Kernels* build : available_kernels()) {
    add(name + "/" + build->name, function, build, arguments...);
  }
}

[[maybe_unused]] const bool kRegistered = [] {
  add("memcpy", plain_copy);
  add_each_build("checked_copy", check, true);
  add_each_build("check", check, false);
  add_each_build("norm", norm);
  add_each_build("maximum_int64", maximum);
  add_each_build("encode_int8", quantize, kInt8Encoding, true);
  add_each_build("decode_int8", quantize, kInt8Encoding, false);
  add_each_build("encode_int4", quantize, kInt4Encoding, true);
  add_each_build("decode_int4", quantize, kInt4Encoding, false);
  for (const Fused& work : kFused) add_each_build(work.name, fused, work);
  return true;
}();

}  // namespace
}  // namespace gradpool
