// The codec, and the copies behind transfers of changes. A payload is passed as tensors that
// are one flat array of bytes.
#include <stdexcept>
#include <string_view>
#include <utility>

#include "bindings/bindings.h"
#include "compression/codec.h"
#include "compression/lossless_model.h"
#include "compression/rounded_model.h"

namespace gradpool::python {
namespace {

std::byte* bytes_of(const Views& payload, const Codec& codec, const Views& tensors) {
  if (payload.size() != 1 ||
      payload.tensor(0).bytes != codec.bytes(*tensors.layout, tensors.indices)) {
    throw std::invalid_argument("the payload has the wrong size");
  }
  return payload.data[0];
}

void encode(const Codec& codec, const Tensors& source, const Tensors& payload,
            const Tensors* before, const Tensors* after, double spike, double decay,
            std::pair<double, double> shares) {
  std::byte* const to = bytes_of(payload.for_writing(), codec, source.views);
  std::optional<Codec::Residual> residual;
  if (before) {
    const Views* const result = after ? &after->for_writing() : nullptr;
    residual = {&before->views, result, spike, decay, shares.first, shares.second};
  }
  run_pass(source.bytes(),
           [&] { codec.encode(source.views, residual ? &*residual : nullptr, to); });
}

bool decode(const Codec& codec, const Tensors& payload, const Tensors& target) {
  const Views& to = target.for_writing();
  const std::byte* const from = bytes_of(payload.views, codec, to);
  bool valid = false;
  run_pass(target.bytes(), [&] { valid = codec.decode(from, to); });
  return valid;
}

// (history, moves, sent, sizes, payload), or None if the copy is past this version.
template <class Model>
py::object pull_changes(Model& model, const Tensors& exact, uint64_t version, uint64_t history,
                        std::vector<uint64_t> moves) {
  using Owner = std::shared_ptr<const Changes>;
  const Progress held{history, std::move(moves)};
  auto owner = std::make_unique<Owner>();
  // Even for small tensors, since it may have to wait for a pull of large ones.
  without_gil([&] { *owner = model.pull(exact.views, version, held); });
  if (!*owner) return py::none();
  const Changes& reply = **owner;
  const py::capsule base(owner.get(), [](void* each) { delete static_cast<Owner*>(each); });
  owner.release();
  const std::vector<uint8_t>& sent = reply.plan.sent;
  return py::make_tuple(
      reply.plan.reached.history, reply.plan.reached.moves,
      py::bytes(std::string(sent.begin(), sent.end())), reply.plan.sizes,
      make_array(py::dtype::of<uint8_t>(), {static_cast<Py_intptr_t>(reply.bytes)},
                 reply.payload.get(), base, false));
}

CatchUp make_plan(uint64_t history, std::vector<uint64_t> moves, const py::bytes& sent,
                  std::vector<uint64_t> sizes) {
  const std::string_view counts = sent;
  return {{history, std::move(moves)}, {counts.begin(), counts.end()}, std::move(sizes)};
}

std::vector<uint32_t> resolved(const Layout& layout, const Indices& indices) {
  if (indices) layout.check(*indices);
  return indices ? *indices : layout.all();
}

template <class Replica>
bool apply_changes(Replica& replica, const CatchUp& plan, const Tensors& payload,
                   const Tensors& target) {
  const Views& to = target.for_writing();
  if (!to.layout->matches(replica.layout()) || payload.views.size() != 1 ||
      payload.views.tensor(0).bytes != replica.payload_bytes(to.indices, plan)) {
    throw std::invalid_argument("the payload does not fit its tensors");
  }
  bool applied = false;
  run_pass(target.bytes(), [&] { applied = replica.apply(plan, payload.views.data[0], to); });
  return applied;
}

template <class Model>
py::class_<Model> bind_model(py::module_& module, const char* name) {
  return py::class_<Model>(module, name)
      .def("pull", pull_changes<Model>)
      .def_property_readonly("resident_bytes",
                             [](const Model& self) { return self.resident_bytes(); });
}

template <class Replica>
py::class_<Replica> bind_replica(py::module_& module, const char* name) {
  return py::class_<Replica>(module, name)
      .def("progress",
           [](Replica& self, const Indices& indices) {
             Progress progress = self.progress(resolved(self.layout(), indices));
             return std::pair(progress.history, std::move(progress.moves));
           })
      .def("payload_bytes",
           [](const Replica& self, const Indices& indices, const CatchUp& plan) {
             return self.payload_bytes(resolved(self.layout(), indices), plan);
           })
      .def("apply", apply_changes<Replica>);
}

}  // namespace

void bind_compression(py::module_& module) {
  py::class_<Codec>(module, "Codec")
      .def(py::init([](uint8_t kind, double fraction) {
        return Codec(static_cast<Codec::Kind>(kind), fraction);
      }))
      .def("payload_bytes",
           [](const Codec& self, const Schema& schema, Indices indices) {
             return self.bytes(*schema.layout, schema.resolve(std::move(indices)));
           })
      .def("encode", encode)
      .def("decode", decode);

  py::class_<CatchUp>(module, "CatchUp").def(py::init(&make_plan));

  bind_model<RoundedModel>(module, "RoundedModel")
      .def(py::init([](const Schema& schema, const Codec& codec, uint64_t history) {
        return std::make_unique<RoundedModel>(schema.layout, codec.integer_encoding(), history);
      }))
      .def("note_round",
           [](RoundedModel& self, uint64_t version, const std::vector<uint32_t>& indices) {
             self.note_round(version, indices);
           });
  bind_replica<RoundedReplica>(module, "RoundedReplica")
      .def(py::init([](const Schema& schema, const Codec& codec) {
        return std::make_unique<RoundedReplica>(schema.layout, codec.integer_encoding());
      }));

  bind_model<LosslessModel>(module, "LosslessModel")
      .def(py::init([](const Schema& schema, uint64_t history) {
        return std::make_unique<LosslessModel>(schema.layout, history);
      }));
  bind_replica<LosslessReplica>(module, "LosslessReplica").def(py::init([](const Schema& schema) {
    return std::make_unique<LosslessReplica>(schema.layout);
  }));
}

}  // namespace gradpool::python
