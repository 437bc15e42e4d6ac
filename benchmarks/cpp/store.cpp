// Pinning and committing, alone and against each other.
#include "store/store.h"

#include <benchmark/benchmark.h>

#include <memory>
#include <thread>
#include <vector>

namespace gradpool {
namespace {

// A model of 4 KB tensors.
std::unique_ptr<Store> make_store(size_t tensors) {
  const auto layout =
      std::make_shared<Layout>(std::vector<Tensor>(tensors, {DType::kFloat32, 1024}));
  const auto zeros = Region::allocate(layout->bytes());
  return std::make_unique<Store>(Views::packed(layout, layout->all(), zeros->data()), 0, false);
}

void pin_once(Store& store) { benchmark::DoNotOptimize(store.pin().version().number); }

void commit_one_tensor(Store& store) {
  static const std::vector<uint32_t> first{0};
  store.commit(first, [](const Views& from, const Views& to) { scan(from, &to, false); });
}

// Times one operation while `state.range(0)` other threads repeat another.
void contend(benchmark::State& state, void (*timed)(Store&), void (*rival)(Store&)) {
  const auto store = make_store(16);
  std::vector<std::jthread> rivals;
  for (int i = 0; i < state.range(0); ++i) {
    rivals.emplace_back([&](std::stop_token token) {
      while (!token.stop_requested()) rival(*store);
    });
  }
  for (auto _ : state) timed(*store);
}

void commit_into_model(benchmark::State& state) {
  const auto store = make_store(state.range(0));
  for (auto _ : state) commit_one_tensor(*store);
}

void commit_beside_held_versions(benchmark::State& state) {
  const auto store = make_store(1);
  std::vector<Store::Pin> held;
  for (int i = 0; i < state.range(0); ++i) {
    held.push_back(store->pin());
    commit_one_tensor(*store);
  }
  for (auto _ : state) commit_one_tensor(*store);
}

void with_rivals(benchmark::internal::Benchmark* each) {
  each->ArgName("rivals")->Arg(0)->Arg(1)->Arg(3)->UseRealTime();
}

BENCHMARK_CAPTURE(contend, pin_against_readers, pin_once, pin_once)->Apply(with_rivals);
BENCHMARK_CAPTURE(contend, pin_against_writers, pin_once, commit_one_tensor)->Apply(with_rivals);
BENCHMARK_CAPTURE(contend, commit_against_readers, commit_one_tensor, pin_once)->Apply(with_rivals);
BENCHMARK(commit_into_model)->ArgName("tensors")->Arg(1)->Arg(100)->Arg(10'000);
BENCHMARK(commit_beside_held_versions)->ArgName("held")->Arg(0)->Arg(10'000);

}  // namespace
}  // namespace gradpool
