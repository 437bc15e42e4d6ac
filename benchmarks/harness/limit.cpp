// The bare loop of limit.py, which compiles it with READS, UPDATES and WRITES for one pass.
#include <cstddef>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

using Line = float __attribute__((vector_size(64)));

void store_past_cache(Line* to, const Line& line) {
#if defined(__AVX512F__)
  _mm512_stream_ps(reinterpret_cast<float*>(to), line);
#elif defined(__AVX__)
  for (int at : {0, 8}) {
    const __m256 half = _mm256_loadu_ps(reinterpret_cast<const float*>(&line) + at);
    _mm256_stream_ps(reinterpret_cast<float*>(to) + at, half);
  }
#else
  *to = line;
#endif
}

template <size_t kAhead>
void move(Line* const* given, size_t begin, size_t end) {
  Line* arrays[READS + UPDATES + WRITES];
  for (int k = 0; k < READS + UPDATES + WRITES; ++k) arrays[k] = given[k];
  Line total{};
  for (size_t i = begin; i < end; ++i) {
    Line sum{};
    for (int k = 0; k < READS + UPDATES; ++k) {
      if (kAhead) __builtin_prefetch(arrays[k] + i + kAhead);
      sum += arrays[k][i];
    }
    for (int k = 0; k < UPDATES; ++k) arrays[READS + k][i] = -sum;
    for (int k = 0; k < WRITES; ++k) store_past_cache(arrays[READS + UPDATES + k] + i, sum);
    if (UPDATES + WRITES == 0) total += sum;
  }
  asm volatile("" : : "m"(total));  // or a pass that only reads would be optimised away
}

}  // namespace

extern "C" void run_pass(Line* const* arrays, size_t lines, size_t threads, bool prefetch) {
  const auto share = [&](size_t thread) {
    const size_t begin = lines * thread / threads, end = lines * (thread + 1) / threads;
    prefetch ? move<32>(arrays, begin, end) : move<0>(arrays, begin, end);
  };
  std::vector<std::jthread> others;
  for (size_t thread = 1; thread < threads; ++thread) others.emplace_back(share, thread);
  share(0);
}
