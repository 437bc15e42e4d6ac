// The codec. A payload is passed as tensors that are one flat array of bytes.
#include <stdexcept>

#include "bindings/bindings.h"
#include "compression/codec.h"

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
            const Tensors* before, const Tensors* after, double spike) {
  std::byte* const to = bytes_of(payload.for_writing(), codec, source.views);
  std::optional<Codec::Residual> residual;
  if (before && after) residual = {&before->views, &after->for_writing(), spike};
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
}

}  // namespace gradpool::python
