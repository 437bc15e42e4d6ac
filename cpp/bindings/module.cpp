#include <poll.h>
#include <sched.h>

#include <cerrno>
#include <chrono>
#include <system_error>

#include "bindings/bindings.h"
#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool::python {
namespace {

// Polls without sleeping, and lets any other runnable thread go first between looks.
bool spin_until_readable(int fd, double seconds) {
  bool readable = false;
  without_gil([&] {
    const auto start = std::chrono::steady_clock::now();
    pollfd watched{fd, POLLIN, 0};
    while (!(readable = poll(&watched, 1, 0) > 0) &&
           std::chrono::steady_clock::now() - start < std::chrono::duration<double>(seconds)) {
      sched_yield();
    }
  });
  return readable;
}

// pybind11 would hand a method uninitialised memory for an instance made by __new__ alone.
void refuse_unconstructed(const py::module_& module) {
  for (const auto& [name, value] : py::dict(module.attr("__dict__"))) {
    if (!PyType_Check(value.ptr())) continue;
    if (auto* type = py::detail::get_type_info(reinterpret_cast<PyTypeObject*>(value.ptr()))) {
      type->operator_new = [](size_t) -> void* { throw py::type_error("__init__ was not called"); };
    }
  }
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
  module.def("spin_until_readable", python::spin_until_readable);
  python::bind_tensors(module);
  python::bind_compression(module);
  python::bind_store(module);
  python::bind_step(module);
  python::bind_collective(module);

  python::refuse_unconstructed(module);  // after every class
}
