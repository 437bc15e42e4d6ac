// Applies a Combination to a model, with or without an optimizer. Every server round, optimizer
// step and gradpool.average goes through here.
#pragma once

#include <optional>
#include <vector>

#include "step/combination.h"
#include "step/optimizer.h"
#include "store/views.h"

namespace gradpool {

class RowPasses;

// What to do with the combined contributions.
struct Step {
  // Without rules, tensors take the combined value. Buffers always do.
  const Rules* rules = nullptr;
  OptimizerState* state = nullptr;  // needed with rules; also keeps the half types' masters
  // The contributions are parameters: damping blends in the current ones, and the gradient is the
  // current value less the combined one.
  bool parameters = false;
  std::optional<double> clip_norm;  // the most that the rules' gradient may measure
  RowPasses* rows = nullptr;        // set by commit_rows
};

// Reads the combination's tensors from `current` and writes their next values to every target,
// which may be `current` itself. Whatever can throw does so before anything is written. Returns
// the norm of the gradient before clipping, or 0 without rules. An extreme norm is measured again
// afterwards, so it is right only if no target is what the gradient was computed from.
double apply(const Combination& combination, const Step& step, const Views* current,
             const std::vector<const Views*>& targets);

}  // namespace gradpool
