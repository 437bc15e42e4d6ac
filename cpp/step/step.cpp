#include "step/step.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

double gradient_norm(const Combination& combination, const Scratch<Pass>& passes) {
  Work work(passes.size());
  for (size_t i = 0; i < passes.size(); ++i) {
    const Tensor& tensor = (*combination.layout())[combination.indices()[i]];
    // The same cost for any number of terms, so that the cuts depend on the model alone.
    work.add(tensor.buffer ? 0 : tensor.count, 2 * item_size(tensor.dtype));
  }
  const auto sum_squares = kernels().sum_squares;
  return std::sqrt(work.run(
      [&](size_t i, size_t begin, size_t end) { return sum_squares(passes[i], begin, end); }));
}

// Adam's bias corrections, remembered from one tensor to the next: pow costs more than a small
// tensor's whole pass.
class Corrections {
 public:
  void set(Pass& pass, const Rule& rule, uint64_t steps) {
    if (rule.optimizer != Optimizer::kAdam && rule.optimizer != Optimizer::kAdamW) return;
    if (&rule != rule_ || steps != steps_) {
      rule_ = &rule;
      steps_ = steps;
      first_ = 1 - std::pow(rule.beta1, static_cast<double>(steps));
      second_ = std::sqrt(1 - std::pow(rule.beta2, static_cast<double>(steps)));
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
    if (step.rules || pass.keep != 0) pass.parameter = parameters->at(item.index);
    records.emplace_back(item.index, attach_state(pass, item.index, step, corrections));
  }

  std::optional<double> norm;
  if (step.clip_norm && step.rules && !step.parameters) {
    norm = gradient_norm(combination, passes);
    const double clip = std::min(*step.clip_norm / (*norm + 1e-6), 1.0);  // as clip_grad_norm_
    for (Pass& pass : passes) pass.clip = clip;
  }
  const double squares = run_passes(layout, combination.indices(), passes);
  for (const auto& [index, record] : records) step.state->set_record(index, record);
  return norm.value_or(std::sqrt(squares));
}

}  // namespace gradpool
