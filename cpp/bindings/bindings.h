// What the binding files share. Bindings hold no policy: they check that what Python passes is
// memory-safe, keep its owners alive, and release the GIL around long passes. Methods take
// `self` by reference: pybind11 calls a pointer to a member function on null when given None.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "store/layout.h"
#include "store/store.h"
#include "store/views.h"

namespace gradpool::python {

namespace py = pybind11;

using Indices = std::optional<std::vector<uint32_t>>;  // None is every tensor

// Python's Layout: a layout with what NumPy needs to make arrays of it.
struct Schema : std::enable_shared_from_this<Schema> {
  std::shared_ptr<const Layout> layout;
  std::vector<py::dtype> dtypes;
  std::vector<std::vector<Py_intptr_t>> shapes;

  // The indices, checked, with None spelled out.
  std::vector<uint32_t> resolve(Indices indices) const;

  // Whether the kernels can use an object's memory, as it is, for a tensor.
  bool usable(uint32_t index, py::handle object, bool writable) const;
};

// Views, with whatever keeps their memory alive.
struct Tensors {
  std::shared_ptr<Schema> schema;
  Views views;
  py::object owner;
  bool writable = false;
  bool of_arrays = false;  // `owner` lists an array for each tensor, and no padding follows them
  bool exposed = false;    // arrays() has handed its memory to Python code

  size_t bytes() const { return views.layout->packed_bytes(views.indices); }
  const Views& for_writing() const;
};

// Python's Store: the store, with the schema for making arrays of its versions.
struct BoundStore {
  std::shared_ptr<Schema> schema;
  std::shared_ptr<Store> store;
};

// An array over memory that `base` keeps alive, or a new one if `data` is null.
py::object make_array(const py::dtype& dtype, const std::vector<Py_intptr_t>& shape, void* data,
                      py::handle base, bool writable);

// At exit, CPython ends a daemon thread that asks for the GIL by unwinding its stack, which would
// drop Python references without the GIL. This guard's destructor blocks such a thread for good.
struct StopIfUnwound {
  bool armed = true;
  ~StopIfUnwound() {
    while (armed) pause();
  }
};

// Calls `work` with the GIL released.
template <class Work>
void without_gil(Work&& work) {
  std::exception_ptr error;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    work();
  } catch (...) {
    error = std::current_exception();
  }
  {
    StopIfUnwound guard;
    PyEval_RestoreThread(thread);
    guard.armed = false;
  }
  if (error) std::rethrow_exception(error);
}

// Calls `work`, releasing the GIL only if it covers many bytes. For short work that would be a
// loss, since winning the GIL back from a busy thread takes milliseconds.
template <class Work>
void run_pass(size_t bytes, Work&& work) {
  constexpr size_t kLong = 128 << 10;
  bytes >= kLong ? without_gil(work) : void(work());
}

void bind_tensors(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_compression(py::module_& module);
void bind_sockets(py::module_& module);
void bind_store(py::module_& module);
void bind_step(py::module_& module);
void bind_rows(py::module_& module);
void bind_collective(py::module_& module);

}  // namespace gradpool::python
