#include "kernels/dispatch.h"

#include <atomic>
#include <stdexcept>
#include <string>

namespace gradpool {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found{&baseline::kKernels};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA has F16C, for which older compilers have no test.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512::kKernels);
  }
#elif defined(__aarch64__)
  found.push_back(&neon::kKernels);
#endif
  return found;
}

std::atomic<const Kernels*>& selected() {
  static std::atomic<const Kernels*> current{available_kernels().back()};
  return current;
}

}  // namespace

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> found = detect();
  return found;
}

const Kernels& kernels() { return *selected().load(); }

void select_kernels(std::string_view name) {
  std::string choices;
  for (const Kernels* build : available_kernels()) {
    if (name == build->name) return selected().store(build);
    choices += (choices.empty() ? "" : ", ") + std::string(build->name);
  }
  throw std::invalid_argument("this processor runs " + choices);
}

}  // namespace gradpool
