// The one combine-and-step, behind every server, strategy and average.
#pragma once

#include <optional>
#include <vector>

#include "step/combination.h"
#include "step/optimizer.h"
#include "store/views.h"

namespace gradpool {

struct Step {
  // Without rules, tensors take the combined value. Buffers always do.
  const Rules* rules = nullptr;
  OptimizerState* state = nullptr;  // needed with rules; also keeps the half types' masters
  // The contributions are parameters: damping blends in the current ones, and the gradient is the
  // current value less the combined one.
  bool parameters = false;
  std::optional<double> clip_norm;  // for gradients
};

// Reads the combination's tensors from `current` and writes their next values to every target,
// which may be `current` itself. Whatever can throw does so before anything is written. Returns
// the norm of the gradient before clipping, or 0 without rules.
double apply(const Combination& combination, const Step& step, const Views* current,
             const std::vector<const Views*>& targets);

}  // namespace gradpool
