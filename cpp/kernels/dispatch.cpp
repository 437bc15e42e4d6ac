#include "kernels/dispatch.h"

#include <atomic>
#include <stdexcept>
#include <string>

#include "kernels/sparse.h"

namespace gradpool {

namespace baseline {
extern const Kernels kKernels;
namespace sparse {
extern const SparseKernels kKernels;
}
}  // namespace baseline
namespace avx2 {
extern const Kernels kKernels;
namespace sparse {
extern const SparseKernels kKernels;
}
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
namespace sparse {
extern const SparseKernels kKernels;
}
}  // namespace avx512
namespace neon {
extern const Kernels kKernels;
namespace sparse {
extern const SparseKernels kKernels;
}
}  // namespace neon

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

const SparseKernels& sparse_kernels() {
  [[maybe_unused]] const Kernels* const build = &kernels();
#if defined(__x86_64__)
  if (build == &avx512::kKernels) return avx512::sparse::kKernels;
  if (build == &avx2::kKernels) return avx2::sparse::kKernels;
#elif defined(__aarch64__)
  if (build == &neon::kKernels) return neon::sparse::kKernels;
#endif
  return baseline::sparse::kKernels;
}

void select_kernels(std::string_view name) {
  std::string choices;
  for (const Kernels* build : available_kernels()) {
    if (name == build->name) return selected().store(build);
    choices += (choices.empty() ? "" : ", ") + std::string(build->name);
  }
  throw std::invalid_argument("this processor runs " + choices);
}

}  // namespace gradpool
