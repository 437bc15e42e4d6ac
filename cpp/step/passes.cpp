#include "step/passes.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <optional>
#include <semaphore>

#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

// The memory in which trimmed means sort: a workspace for each thread. It is allocated before the
// passes start, because a pass that has begun to write must not fail. Thread-safe.
class Workspaces {
 public:
  Workspaces(size_t terms, size_t threads) : rows_(terms * threads), available_(threads) {
    for (size_t i = 0; i < threads; ++i) free_.push_back(&rows_[i * terms]);
  }

  // Calls a kernel with a copy of `pass` that has a workspace to itself.
  double run(auto kernel, Pass pass, size_t begin, size_t end) {
    available_.acquire();  // waits only if the number of threads was raised meanwhile
    std::unique_lock lock(mutex_);
    pass.workspace = free_.back();
    free_.pop_back();
    lock.unlock();
    const double result = kernel(pass, begin, end);
    lock.lock();
    free_.push_back(pass.workspace);
    available_.release();
    return result;
  }

 private:
  struct alignas(kAlignment) Row {
    std::byte keys[kTrimRowBytes];
  };
  std::vector<Row> rows_;
  std::counting_semaphore<> available_;
  std::mutex mutex_;  // guards free_
  std::vector<void*> free_;
};

// Nothing, unless a pass trims.
std::optional<Workspaces> workspaces_for(const Scratch<Pass>& passes) {
  size_t terms = 0;
  for (const Pass& pass : passes) terms = std::max(terms, pass.trims ? pass.term_count : 0);
  if (terms == 0) return std::nullopt;
  return std::optional<Workspaces>(std::in_place, terms, num_threads());
}

}  // namespace

double run_passes(const Layout& layout, const std::vector<uint32_t>& indices,
                  Scratch<Pass>& passes) {
  Work work(passes.size());
  for (size_t i = 0; i < passes.size(); ++i) {
    const Pass& pass = passes[i];
    size_t streams = pass.term_count + pass.output_count + (pass.parameter != nullptr);
    for (const void* state : pass.state) streams += state ? 2 : 0;
    work.add(layout[indices[i]].count, std::max<size_t>(streams, 1) * item_size(pass.dtype));
  }
  if (worth_streaming(work.bytes())) {
    for (size_t i = 0; i < passes.size(); ++i) {
      // Wide outputs are an Accumulator's sum, which is soon read again and should stay cached.
      passes[i].stream = !passes[i].wide_outputs && long_enough_to_stream(layout[indices[i]].bytes);
    }
  }
  const Kernels& build = kernels();
  std::optional<Workspaces> workspaces = workspaces_for(passes);
  return work.run([&](size_t i, size_t begin, size_t end) {
    const Pass& pass = passes[i];
    if (pass.trims) return workspaces->run(build.run, pass, begin, end);
    if (is_float(pass.dtype)) return build.run(pass, begin, end);
    for (size_t k = 0; k < pass.output_count; ++k) {
      build.fold(Fold::kMax, pass.dtype, pass.terms, pass.term_count, pass.outputs[k], begin, end);
    }
    return 0.0;
  });
}

Norm gradient_norm(const Layout& layout, const std::vector<uint32_t>& indices,
                   const Scratch<Pass>& passes) {
  Work work(passes.size());
  bool has_float64 = false;
  for (uint32_t index : indices) {
    const Tensor& tensor = layout[index];
    // The same cost for any number of terms, so that the cuts depend on the model alone.
    work.add(tensor.buffer ? 0 : tensor.count, 2 * item_size(tensor.dtype));
    has_float64 |= !tensor.buffer && tensor.dtype == DType::kFloat64;
  }
  const auto kernel = kernels().sum_squares;
  std::optional<Workspaces> workspaces = workspaces_for(passes);
  const auto norm_in = [&](double unit) {
    const double squares = work.run([&](size_t i, size_t begin, size_t end) {
      Pass pass = passes[i];
      pass.norm_scale = 1 / unit;
      return pass.trims ? workspaces->run(kernel, pass, begin, end) : kernel(pass, begin, end);
    });
    return Norm{std::sqrt(squares), unit};
  };

  // Squares are added in float64, so only those of float64 values can overflow or vanish.
  const Norm norm = norm_in(1);
  if (has_float64 && std::isinf(norm.scaled)) return norm_in(0x1p600);
  if (has_float64 && norm.scaled < 0x1p-450) return norm_in(0x1p-600);
  return norm;
}

}  // namespace gradpool
