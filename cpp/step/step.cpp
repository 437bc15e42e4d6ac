#include "step/step.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <new>
#include <stdexcept>
#include <utility>

#include "step/passes.h"
#include "step/rows.h"

namespace gradpool {
namespace {

// Has the passes scale the gradient down to a norm of `limit`, as torch's clip_grad_norm_ does.
void clip(Scratch<Pass>& passes, Norm norm, double limit) {
  const double factor = std::min(limit / (norm.value() + 1e-6), 1.0);
  // A factor that the dtype would round to few digits, or to 0, is applied as its root, twice.
  const double root =
      std::sqrt(limit) / std::sqrt(norm.scaled + 1e-6 / norm.unit) / std::sqrt(norm.unit);
  for (Pass& pass : passes) {
    if (factor < (pass.dtype == DType::kFloat64 ? DBL_MIN : FLT_MIN)) {
      pass.clip = pass.clip_again = root;
    } else {
      pass.clip = factor;
    }
  }
}

// Whether the sum of squares that the passes added in float32 neither overflowed nor lost digits.
bool is_reliable(double squares) {
  return squares == 0 || (squares >= 0x1p-80 && !std::isinf(squares));
}

// The gradient's norm after the passes have run, or NaN if there is no memory to measure it: the
// step has been taken, so it is too late to throw.
double measure_again(const Layout& layout, const std::vector<uint32_t>& indices,
                     Scratch<Pass>& passes) try {
  for (Pass& pass : passes) pass.master = nullptr;  // the masters hold the next values by now
  return gradient_norm(layout, indices, passes).value();
} catch (const std::bad_alloc&) {
  return NAN;
}

// Adam's bias corrections, remembered from one tensor to the next: pow costs more than a small
// tensor's whole pass.
class Corrections {
 public:
  void set(Pass& pass, const Rule& rule, uint64_t steps) {
    if (!corrects_bias(rule.optimizer)) return;
    if (&rule != rule_ || steps != steps_) {
      rule_ = &rule;
      steps_ = steps;
      first_ = 1 - std::pow(rule.beta1, static_cast<double>(steps));
      second_ = std::sqrt(1 - std::pow(rule.beta2, static_cast<double>(steps)));
      // SparseAdam adds eps before the second correction, which so only scales the step.
      if (rule.optimizer == Optimizer::kSparseAdam) first_ /= std::exchange(second_, 1);
    }
    pass.correction1 = first_;
    pass.correction2 = second_;
  }

 private:
  const Rule* rule_ = nullptr;
  uint64_t steps_ = 0;
  double first_ = 1, second_ = 1;
};

// Points a pass at its tensor's state, and returns the record the tensor will have afterwards.
OptimizerState::Record attach_state(Pass& pass, uint32_t index, const Step& step,
                                    Corrections& corrections) {
  OptimizerState& state = *step.state;
  OptimizerState::Record record = state.record(index);
  uint8_t slots = is_half(pass.dtype) ? 1 << kMasterSlot : 0;
  if (step.rules) {
    pass.rule = &step.rules->of(index);
    pass.towards = step.parameters;
    pass.first_momentum = !(record.slots & 1);
    slots |= slots_of(*pass.rule);
    record.optimizer = pass.rule->optimizer;
    corrections.set(pass, *pass.rule, ++record.steps);
  }
  state.reserve(slots);
  for (int slot = 0; slot < kSlots; ++slot) {
    if (slots >> slot & 1) {
      (slot == kMasterSlot ? pass.master : pass.state[slot]) = state.array(index, slot);
    }
  }
  record.slots |= slots;
  return record;
}

void check_arguments(const Combination& combination, const Step& step, const Views* current,
                     const std::vector<const Views*>& targets) {
  const auto& layout = combination.layout();
  const auto foreign = [&](const Views* views) { return !views->layout->matches(*layout); };
  if ((current && foreign(current)) || std::any_of(targets.begin(), targets.end(), foreign) ||
      (step.state && step.state->layout() != layout)) {
    throw std::invalid_argument("the tensors are of different models");
  }
  if ((step.rules || step.parameters) && !(current && step.state)) {
    throw std::invalid_argument("a step needs the current parameters and their state");
  }
  if (step.rules && step.state->conflict(*step.rules, combination.indices())) {
    throw std::invalid_argument("a tensor's optimizer cannot change its class");
  }
}

}  // namespace

double apply(const Combination& combination, const Step& step, const Views* current,
             const std::vector<const Views*>& targets) {
  check_arguments(combination, step, current, targets);
  const Layout& layout = *combination.layout();
  const size_t count = combination.items().size();

  std::vector<Cursor> cursors;
  for (const Views* target : targets) cursors.emplace_back(*target);
  std::optional<Cursor> parameters;
  if (current) parameters.emplace(*current);

  Scratch<Pass> passes;
  Scratch<void*> outputs;
  Scratch<std::pair<uint32_t, OptimizerState::Record>> records;
  passes.reserve(count);
  outputs.reserve(count * targets.size());
  records.reserve(count);
  Corrections corrections;
  for (const Combination::Item& item : combination.items()) {
    Pass& pass = passes.emplace_back(combination.pass(item));
    pass.outputs = outputs.data() + outputs.size();
    pass.output_count = targets.size();
    for (Cursor& cursor : cursors) outputs.push_back(cursor.at(item.index));
    if (layout[item.index].buffer || !step.state) continue;
    if (step.parameters) pass.keep = item.keep;
    if (step.rules || pass.keep != 0 || pass.blends) pass.parameter = parameters->at(item.index);
    records.emplace_back(item.index, attach_state(pass, item.index, step, corrections));
  }

  const std::vector<uint32_t>& indices = combination.indices();
  const Layout& sizes = step.rows ? step.rows->gather(indices, passes) : layout;
  std::optional<Norm> norm;
  if (step.clip_norm && step.rules) {
    norm = gradient_norm(sizes, indices, passes);
    clip(passes, *norm, *step.clip_norm);
  }
  const double squares = run_passes(sizes, indices, passes);
  if (step.rows) step.rows->scatter();
  for (const auto& [index, record] : records) step.state->set_record(index, record);
  if (norm) return norm->value();
  return is_reliable(squares) ? std::sqrt(squares) : measure_again(sizes, indices, passes);
}

}  // namespace gradpool
