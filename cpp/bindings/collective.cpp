// The exchange among a group's ranks, and the collectives that run on it.
#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "bindings/bindings.h"
#include "collective/collectives.h"

namespace gradpool::python {
namespace {

// Calls a Python object's methods from a thread that has released the GIL.
class PythonNetwork : public Network {
 public:
  explicit PythonNetwork(py::handle network) : network_(network) {}

  void carry(std::span<const Transfer> transfers) override {
    call("carry", [&] {
      py::list all;
      for (const Transfer& transfer : transfers) {
        py::list outgoing;
        for (Bytes bytes : {transfer.header, transfer.part, transfer.shared}) {
          if (!bytes.empty()) outgoing.append(view(bytes.data(), bytes.size()));
        }
        all.append(py::make_tuple(transfer.peer, outgoing,
                                  view(transfer.inbox.data(), transfer.inbox.size())));
      }
      return all;
    });
  }

  void check(const std::vector<uint32_t>& awaited) override {
    call("check", [&] { return py::cast(awaited); });
  }

 private:
  static py::memoryview view(auto* data, size_t bytes) {
    return py::memoryview::from_memory(data, static_cast<py::ssize_t>(bytes));
  }

  // Calls a method with the GIL, which also runs any pending signal handlers. It uses PyObject*,
  // not py::object, because at exit the stack may be unwound without the GIL (see StopIfUnwound).
  void call(const char* method, auto make_argument) {
    std::exception_ptr error;
    StopIfUnwound guard;
    const PyGILState_STATE state = PyGILState_Ensure();
    try {
      PyObject* const argument = make_argument().release().ptr();
      PyObject* const result = PyObject_CallMethod(network_.ptr(), method, "(N)", argument);
      if (!result) throw py::error_already_set();
      Py_DECREF(result);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    PyGILState_Release(state);
    guard.armed = false;
    if (error) std::rethrow_exception(error);
  }

  py::handle network_;
};

// Runs a collective without the GIL, with a Python object as its Network.
template <class Collective>
auto run(Exchange& exchange, py::handle object, uint64_t signature, Collective collective) {
  PythonNetwork network(object);
  const Call call{exchange, network, signature};
  decltype(collective(call)) result{};
  without_gil([&] { result = collective(call); });
  return result;
}

Op op_of(uint8_t code) {
  if (static_cast<Op>(code) > Op::kMin) throw std::invalid_argument("unknown op");
  return static_cast<Op>(code);
}

// What repeated reductions of one array in place have in common. Setting it up anew would take
// longer than a small reduction does. Used by one thread at a time.
struct ArrayPlan {
  ArrayPlan(Schema& of, uint8_t op, bool hierarchical, uint64_t call)
      : schema(of.shared_from_this()),
        views{of.layout, {0}, {nullptr}},
        options{.op = op_of(op), .hierarchical = hierarchical},
        signature(call) {
    if (of.layout->size() != 1) throw std::invalid_argument("a plan is for one tensor");
  }

  std::shared_ptr<Schema> schema;
  Views views;
  ReduceOptions options;
  uint64_t signature;
  std::optional<Reduction> reduction;
};

// Whether the ranks agreed, or nothing for an array that the plan is not for.
std::optional<bool> reduce_array(ArrayPlan& plan, Exchange& exchange, py::handle network,
                                 py::handle array) {
  if (!plan.schema->usable(0, array, true)) return std::nullopt;
  plan.views.data[0] = reinterpret_cast<std::byte*>(py::detail::array_proxy(array.ptr())->data);
  return run(exchange, network, plan.signature, [&](const Call& call) {
    return reduce(call, plan.views, plan.views, plan.options, &plan.reduction).has_value();
  });
}

// The size of an array that must be one block of plain values.
size_t flat_bytes(const py::array& array) {
  if (!(array.flags() & py::array::c_style) || array.dtype().kind() == 'O') {
    throw std::invalid_argument("an array is not contiguous, or holds objects");
  }
  return static_cast<size_t>(array.nbytes());
}

// The indices of the tensors that share memory with another, as tied weights do.
std::vector<uint32_t> overlapping(const Tensors& tensors) {
  std::vector<std::pair<uintptr_t, size_t>> starts;  // with each tensor's position
  for (size_t i = 0; i < tensors.views.size(); ++i) {
    const auto start = reinterpret_cast<uintptr_t>(tensors.views.data[i]);
    if (tensors.views.tensor(i).bytes) starts.emplace_back(start, i);
  }
  std::ranges::sort(starts);
  std::vector<uint32_t> found;
  uintptr_t reached = 0;
  for (size_t k = 0; k < starts.size(); ++k) {
    const auto [start, i] = starts[k];
    const uintptr_t end = start + tensors.views.tensor(i).bytes;
    if (start < reached || (k + 1 < starts.size() && starts[k + 1].first < end)) {
      found.push_back(tensors.views.indices[i]);
    }
    reached = std::max(reached, end);
  }
  return found;
}

}  // namespace

void bind_collective(py::module_& module) {
  const auto op = [](const char* name, Op code) { return py::arg(name) = static_cast<int>(code); };
  module.attr("OPS") = py::dict(op("mean", Op::kMean), op("sum", Op::kSum), op("max", Op::kMax),
                                op("min", Op::kMin));
  module.def("overlapping", overlapping);

  py::class_<Reduced>(module, "Reduced")
      .def_readonly("weights", &Reduced::weights)
      .def_readonly("indices", &Reduced::indices)
      .def_readonly("refused", &Reduced::refused);

  py::class_<ArrayPlan>(module, "ArrayPlan").def(py::init<Schema&, uint8_t, bool, uint64_t>());
  module.def("reduce_array", reduce_array);

  py::class_<Exchange>(module, "Exchange")
      .def(py::init([](uint32_t rank, std::vector<std::shared_ptr<Region>> mailboxes,
                       std::vector<uint32_t> hosts, size_t slot, size_t part, size_t one_hop) {
        return Exchange(rank, std::move(mailboxes), std::move(hosts), slot, {part, one_hop});
      }))
      .def_static("largest_part", &Exchange::largest_part)
      .def_static("mailbox_bytes", Exchange::mailbox_bytes)
      .def_property_readonly("bytes_sent",
                             [](const Exchange& self) {
                               std::vector<uint64_t> sent;
                               for (uint32_t rank : self.world()) {
                                 sent.push_back(self.bytes_sent(rank));
                               }
                               return sent;
                             })
      .def("reduce",
           [](Exchange& self, py::handle network, uint64_t signature, const Tensors& source,
              const Tensors& target, uint8_t op, double weight, bool hierarchical, bool check) {
             const ReduceOptions options{op_of(op), weight, hierarchical, check};
             return run(self, network, signature, [&](const Call& call) {
               return reduce(call, source.views, target.for_writing(), options);
             });
           })
      .def("broadcast",
           [](Exchange& self, py::handle network, uint64_t signature, const Tensors& tensors,
              uint32_t root) {
             const Views& views = root == self.rank() ? tensors.views : tensors.for_writing();
             return run(self, network, signature,
                        [&](const Call& call) { return broadcast(call, views, root); });
           })
      .def("all_gather",
           [](Exchange& self, py::handle network, uint64_t signature, const py::bytes& message,
              size_t limit) -> std::optional<std::vector<py::bytes>> {
             const std::string_view text = message;
             const auto all = run(self, network, signature, [&](const Call& call) {
               return all_gather(call, std::as_bytes(std::span(text)), limit);
             });
             if (!all) return std::nullopt;
             return std::vector<py::bytes>(all->begin(), all->end());
           })
      .def("all_to_all",
           [](Exchange& self, py::handle network, uint64_t signature,
              const std::vector<py::array>& outgoing, std::vector<py::array> incoming) {
             std::vector<Bytes> sources;
             std::vector<std::span<std::byte>> targets;
             for (const py::array& array : outgoing) {
               sources.emplace_back(static_cast<const std::byte*>(array.data()), flat_bytes(array));
             }
             for (py::array& array : incoming) {
               targets.emplace_back(static_cast<std::byte*>(array.mutable_data()),
                                    flat_bytes(array));
             }
             return run(self, network, signature,
                        [&](const Call& call) { return all_to_all(call, sources, targets); });
           })
      .attr("HEADER_BYTES") = sizeof(Header);
}

}  // namespace gradpool::python
