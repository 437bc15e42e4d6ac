// Python's view of cpp/step: optimizers, their state, and applying contributions to a model.
#include "step/step.h"

#include <stdexcept>
#include <tuple>
#include <utility>

#include "bindings/bindings.h"
#include "kernels/float_mode.h"
#include "step/drift.h"

namespace gradpool::python {
namespace {

// Reads (tensors, weight, damping) triples, and adds their size to `bytes`. They come in a tuple,
// not a list, so that no other thread can free one while the GIL is released.
std::vector<Contribution> contributions_of(const py::tuple& triples, size_t& bytes) {
  std::vector<Contribution> contributions;
  contributions.reserve(triples.size());
  for (py::handle item : triples) {
    if (!PyTuple_Check(item.ptr())) throw py::type_error("expected (tensors, weight, damping)");
    const auto triple = py::reinterpret_borrow<py::tuple>(item);
    const Tensors& tensors = triple[0].cast<const Tensors&>();
    contributions.push_back({&tensors.views, triple[1].cast<double>(), triple[2].cast<double>()});
    bytes += tensors.bytes();
  }
  return contributions;
}

// Closes a round: publishes the store's next version, and returns the gradient's norm.
double commit(BoundStore& bound, const py::tuple& triples, const Accumulator* accumulator,
              const Rules* rules, OptimizerState& state, bool parameters,
              std::optional<double> clip_norm, std::optional<double> trim) {
  if (trim && accumulator) throw std::invalid_argument("a running sum cannot be trimmed");
  size_t bytes = accumulator ? accumulator->resident_bytes() : 0;
  const std::vector<Contribution> contributions = contributions_of(triples, bytes);
  double norm = 0;
  run_pass(bytes, [&] {
    const DefaultFloatMode float_mode;
    const auto& layout = bound.store->layout();
    const Combination combination =
        trim ? Combination(layout, contributions, {*trim, parameters})
             : Combination(layout, contributions, accumulator, Combination::Mode::kMean);
    bound.store->commit(combination.indices(), [&](const Views& current, const Views& next) {
      norm = apply(combination, {rules, &state, parameters, clip_norm}, &current, {&next});
    });
  });
  return norm;
}

// Combines and steps in the caller's own tensors, from outputs[0] into every output.
double apply_to(const Schema& schema, const py::tuple& triples, bool mean, const py::tuple& outputs,
                const Rules* rules, OptimizerState* state, std::optional<double> clip_norm) {
  size_t bytes = 0;
  const std::vector<Contribution> contributions = contributions_of(triples, bytes);
  std::vector<const Views*> targets;
  for (py::handle output : outputs) targets.push_back(&output.cast<const Tensors&>().for_writing());
  if (targets.empty()) throw std::invalid_argument("no output");
  double norm = 0;
  run_pass(bytes, [&] {
    const Combination combination(schema.layout, contributions, nullptr,
                                  mean ? Combination::Mode::kMean : Combination::Mode::kSum);
    norm = apply(combination, {rules, state, false, clip_norm}, targets[0], targets);
  });
  return norm;
}

Rule make_rule(uint8_t optimizer, double lr, double momentum, double dampening, double weight_decay,
               std::pair<double, double> betas, double eps, double alpha, bool nesterov,
               bool centered) {
  return {static_cast<Optimizer>(optimizer),
          lr,
          momentum,
          dampening,
          weight_decay,
          betas.first,
          betas.second,
          eps,
          alpha,
          nesterov,
          centered};
}

// The bytes of one of a tensor's state arrays.
py::object state_array(const py::object& self, uint32_t index, int slot) {
  const auto& state = self.cast<const OptimizerState&>();
  if (slot < 0 || slot >= kSlots || !(state.record(index).slots >> slot & 1)) {
    throw std::out_of_range("no such state");
  }
  const Tensor& tensor = (*state.layout())[index];
  return make_array(py::dtype::of<uint8_t>(),
                    {static_cast<Py_intptr_t>(tensor.count * wide_size(tensor.dtype))},
                    state.array(index, slot), self, true);
}

void set_record(OptimizerState& state, uint32_t index, uint8_t optimizer, uint64_t steps,
                uint8_t slots) {
  if (index >= state.layout()->size() || (*state.layout())[index].buffer ||
      (optimizer && !name_of(static_cast<Optimizer>(optimizer))) || slots >> kSlots) {
    throw std::invalid_argument("impossible optimizer state");
  }
  state.reserve(slots);
  state.set_record(index, {static_cast<Optimizer>(optimizer), steps, slots});
}

// The code of each optimizer, by its name.
py::dict optimizer_codes() {
  py::dict codes;
  for (uint8_t code = 1; const char* name = name_of(static_cast<Optimizer>(code)); ++code) {
    codes[name] = code;
  }
  return codes;
}

}  // namespace

void bind_step(py::module_& module) {
  module.def("write_drift", [](const Tensors& anchors, const Tensors& now, const Tensors& target) {
    const Views& to = target.for_writing();
    bool finite = false;
    run_pass(target.bytes(), [&] {
      const DefaultFloatMode float_mode;
      finite = write_drift(anchors.views, now.views, to);
    });
    return finite;
  });
  module.def("copy_to_both",
             [](const Tensors& source, const Tensors& first, const Tensors& second) {
               const Views &one = first.for_writing(), &other = second.for_writing();
               run_pass(source.bytes(), [&] { copy_to_both(source.views, one, other); });
             });
  using py::arg;
  module.attr("OPTIMIZERS") = optimizer_codes();
  module.attr("MASTER_SLOT") = kMasterSlot;
  py::class_<Rule>(module, "Rule")
      .def(py::init(&make_rule), arg("optimizer"), arg("lr"), arg("momentum") = 0.0,
           arg("dampening") = 0.0, arg("weight_decay") = 0.0, arg("betas") = std::pair(0.0, 0.0),
           arg("eps") = 0.0, arg("alpha") = 0.0, arg("nesterov") = false, arg("centered") = false);
  py::class_<Rules>(module, "Rules").def(py::init<std::vector<Rule>, std::vector<uint32_t>>());

  py::class_<OptimizerState>(module, "OptimizerState")
      .def(py::init([](const Schema& schema) { return OptimizerState(schema.layout); }))
      .def("record",
           [](const OptimizerState& self, uint32_t index) {
             const OptimizerState::Record& record = self.record(index);
             return std::tuple(static_cast<int>(record.optimizer), record.steps, +record.slots);
           })
      .def("set_record", set_record)
      .def("array", state_array)
      .def("conflict",
           [](const OptimizerState& self, const Rules& rules, Indices indices) {
             if (!indices) return self.conflict(rules, self.layout()->all());
             self.layout()->check(*indices);
             return self.conflict(rules, *indices);
           })
      .def_property_readonly("resident_bytes",
                             [](const OptimizerState& self) { return self.resident_bytes(); });

  py::class_<Accumulator>(module, "Accumulator")
      .def(py::init([](const Schema& schema) { return Accumulator(schema.layout); }))
      .def("add",
           [](Accumulator& self, const Tensors& tensors, double weight, double damping) {
             run_pass(tensors.bytes(), [&] { self.add({&tensors.views, weight, damping}); });
           })
      .def("clear", [](Accumulator& self) { self.clear(); })
      .def_property_readonly("count", [](const Accumulator& self) { return self.count(); })
      .def_property_readonly("resident_bytes",
                             [](const Accumulator& self) { return self.resident_bytes(); });

  module.def("commit", commit);
  module.def("apply", apply_to);
}

}  // namespace gradpool::python
