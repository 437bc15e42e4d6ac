// The extension module gradpool._native. python/gradpool/_native.pyi describes it.
#include <cerrno>
#include <system_error>

#include "bindings/bindings.h"
#include "kernels/crc32.h"
#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool::python {
namespace {

// Makes it a TypeError to use an instance that was made by __new__ alone. pybind11 would otherwise
// call its methods on uninitialised memory.
void refuse_unconstructed(const py::module_& module) {
  for (const auto& [name, value] : py::dict(module.attr("__dict__"))) {
    if (!PyType_Check(value.ptr())) continue;
    if (auto* type = py::detail::get_type_info(reinterpret_cast<PyTypeObject*>(value.ptr()))) {
      type->operator_new = [](size_t) -> void* { throw py::type_error("__init__ was not called"); };
    }
  }
}

std::optional<py::bytes> fold_buffer(const py::buffer& data, uint32_t crc) {
  const py::buffer_info view = data.request();
  if (!PyBuffer_IsContiguous(view.view(), 'C')) throw py::value_error("data is not contiguous");
  const auto size = static_cast<size_t>(view.view()->len);
  std::optional<std::string> folded;
  run_pass(size, [&] { folded = fold_for_crc32(static_cast<const char*>(view.ptr), size, crc); });
  if (!folded) return std::nullopt;
  return py::bytes(*folded);
}

}  // namespace
}  // namespace gradpool::python

PYBIND11_MODULE(_native, module) {
  using namespace gradpool;
  pybind11::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const std::system_error& failure) {
      errno = failure.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  module.def("simd_level", [] { return kernels().name; });
  module.def("select_simd", select_kernels);
  module.def("num_threads", num_threads);
  module.def("set_num_threads", set_num_threads);
  module.def("fold_for_crc32", python::fold_buffer);
  python::bind_sockets(module);
  python::bind_tensors(module);
  python::bind_dlpack(module);
  python::bind_compression(module);
  python::bind_store(module);
  python::bind_step(module);
  python::bind_rows(module);
  python::bind_collective(module);

  python::refuse_unconstructed(module);  // after every class
}
