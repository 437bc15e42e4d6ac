// Regions, the store and its pinned versions.
#include "store/store.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "bindings/bindings.h"
#include "store/region.h"

namespace gradpool::python {
namespace {

std::atomic<uint64_t> forks{0};  // how many times this process has forked

// Tensors of one version, pinned for as long as they or their arrays are referenced.
struct Pinned : Tensors {
  Pinned(const BoundStore& bound, const std::vector<uint32_t>& indices)
      : store(bound.store), pin(store->pin()) {
    schema = bound.schema;
    views = pin.views(indices);
  }
  ~Pinned() {
    // A child forked meanwhile has these arrays too, and cannot say when it is done with them.
    if (exposed && forks != forks_before) pin.retire();
  }

  std::shared_ptr<Store> store;
  Store::Pin pin;
  uint64_t forks_before = forks;
};

// Tells another process where a version lies: its planes as (id, descriptor), and which of them
// holds each tensor. The table is None if there is one plane.
std::pair<std::vector<std::pair<uint64_t, int>>, Indices> placement(const Pinned& pinned) {
  const Version& version = pinned.pin.version();
  std::vector<std::pair<uint64_t, int>> planes;
  for (const Plane* plane : version.planes) planes.emplace_back(plane->id, plane->region->fd());
  if (planes.size() == 1) return {planes, std::nullopt};
  std::vector<uint32_t> table;
  for (uint32_t index : pinned.views.indices) table.push_back(version.table[index]);
  return {planes, table};
}

// The other side of placement(): a version's tensors in planes that this process has mapped.
Tensors in_planes(Schema& schema, const py::tuple& planes, const Indices& table, Indices chosen,
                  const py::object& lease) {
  const Layout& layout = *schema.layout;
  std::vector<std::byte*> bases;
  for (py::handle plane : planes) {
    const Region& region = plane.cast<const Region&>();
    if (region.size() < layout.bytes()) throw std::invalid_argument("a plane is too small");
    bases.push_back(region.data());
  }
  Views views{schema.layout, schema.resolve(std::move(chosen)), {}};
  if (table && table->size() != views.size()) throw std::invalid_argument("a wrong plane table");
  views.data.reserve(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    const size_t plane = table ? (*table)[i] : 0;
    if (plane >= bases.size()) throw std::invalid_argument("a wrong plane table");
    views.data.push_back(bases[plane] + views.tensor(i).offset);
  }
  return {schema.shared_from_this(), std::move(views), py::make_tuple(planes, lease)};
}

}  // namespace

void bind_store(py::module_& module) {
  pthread_atfork([] { ++forks; }, nullptr, nullptr);

  py::class_<Region, std::shared_ptr<Region>>(module, "Region", py::buffer_protocol())
      .def_static("allocate", Region::allocate)
      .def_static("allocate_shared", Region::allocate_shared)
      .def_static("attach", Region::attach)
      .def_property_readonly("size", [](const Region& self) { return self.size(); })
      .def_property_readonly("fd", [](const Region& self) { return self.fd(); })
      .def("resident_bytes", [](const Region& self) { return self.resident_bytes(); })
      .def("use_huge_pages",
           [](Region& self) { without_gil([&] { self.use_huge_pages(0, self.size()); }); })
      .def("evict", [](Region& self) { self.evict(); })
      .def("divorce", [](Region& self) { self.divorce(); })
      .def_buffer([](Region& self) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(self.data()),
                               static_cast<py::ssize_t>(self.size()), !self.writable());
      });

  py::class_<Pinned, Tensors>(module, "Pinned")
      .def_property_readonly("version",
                             [](const Pinned& self) { return self.pin.version().number; })
      .def("placement", placement)
      .def("retire", [](const Pinned& self) { self.pin.retire(); });
  module.def("in_planes", in_planes);

  py::class_<BoundStore>(module, "Store")
      .def(py::init([](const Tensors& initial, uint64_t version, bool shared) {
        BoundStore bound{initial.schema, nullptr};
        run_pass(initial.bytes(),
                 [&] { bound.store = std::make_shared<Store>(initial.views, version, shared); });
        return bound;
      }))
      .def("pin",
           [](const BoundStore& self, Indices indices) {
             return std::make_unique<Pinned>(self, self.schema->resolve(std::move(indices)));
           })
      .def("share", [](BoundStore& self) { without_gil([&] { self.store->share(); }); })
      .def(
          "overwrite",
          [](BoundStore& self, const Tensors& values, uint64_t advance) {
            const auto copy = [&](const Views&, const Views& next) {
              scan(values.views, &next, false);
            };
            if (values.schema != self.schema) throw std::invalid_argument("another model");
            without_gil([&] { self.store->commit(values.views.indices, copy, advance); });
          },
          py::arg("values"), py::arg("advance") = 0)
      .def("trim",
           [](BoundStore& self, uint32_t idle_milliseconds) {
             without_gil([&] { self.store->trim(std::chrono::milliseconds(idle_milliseconds)); });
           })
      .def_property_readonly(
          "version", [](const BoundStore& self) { return self.store->pin().version().number; })
      .def_property_readonly("resident_bytes",
                             [](const BoundStore& self) { return self.store->resident_bytes(); })
      .def_property_readonly("planes_dropped",
                             [](const BoundStore& self) { return self.store->planes_dropped(); });
}

}  // namespace gradpool::python
