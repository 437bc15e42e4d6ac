// Python's Layout and Tensors: turns NumPy arrays and flat buffers into Views, and back.
#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "bindings/bindings.h"

namespace gradpool::python {
namespace {

using NumPy = py::detail::npy_api;
using Spec =
    std::tuple<py::dtype, uint8_t, std::vector<Py_intptr_t>, bool>;  // dtype, code, shape, buffer

// NumPy's name for each DType.
constexpr const char* kDTypeNames[] = {"float32", "float64", "float16", "bfloat16", "bool",
                                       "int8",    "uint8",   "int16",   "uint16",   "int32",
                                       "uint32",  "int64",   "uint64"};
static_assert(std::size(kDTypeNames) == static_cast<size_t>(DType::kUInt64) + 1);

std::shared_ptr<Schema> make_schema(std::vector<Spec> specs) {
  auto schema = std::make_shared<Schema>();
  std::vector<Tensor> tensors;
  for (auto& [dtype, code, shape, buffer] : specs) {
    Tensor tensor{static_cast<DType>(code), 1, buffer};
    if (tensor.dtype > DType::kUInt64 || dtype.has_fields() || dtype.kind() == 'O' ||
        static_cast<size_t>(dtype.itemsize()) != item_size(tensor.dtype)) {
      throw std::invalid_argument("unknown dtype");
    }
    for (Py_intptr_t extent : shape) {
      if (extent < 0 || __builtin_mul_overflow(tensor.count, extent, &tensor.count)) {
        throw std::invalid_argument("impossible shape");
      }
    }
    tensors.push_back(tensor);
    schema->dtypes.push_back(std::move(dtype));
    schema->shapes.push_back(std::move(shape));
  }
  schema->layout = std::make_shared<Layout>(std::move(tensors));
  return schema;
}

void append(Tensors& tensors, uint32_t index, py::handle array) {
  tensors.views.indices.push_back(index);
  tensors.views.data.push_back(
      reinterpret_cast<std::byte*>(py::detail::array_proxy(array.ptr())->data));
  if (PyList_Append(tensors.owner.ptr(), array.ptr()) != 0) throw py::error_already_set();
}

// A Tensors with nothing in it yet, for append().
Tensors no_arrays(Schema& schema, size_t capacity, bool writable) {
  Tensors tensors{schema.shared_from_this(), {schema.layout, {}, {}}, py::list(), writable, true};
  tensors.views.indices.reserve(capacity);
  tensors.views.data.reserve(capacity);
  return tensors;
}

// Prefetches the array objects a few places on. With thousands of tensors, cache misses on these
// and on their shapes are most of the cost of binding.
void prefetch_after(const py::list& objects, size_t position) {
  constexpr size_t kAhead = 6;
  if (position + 2 * kAhead >= objects.size()) return;
  __builtin_prefetch(PyList_GET_ITEM(objects.ptr(), position + 2 * kAhead));
  PyObject* const nearer = PyList_GET_ITEM(objects.ptr(), position + kAhead);
  if (Py_TYPE(nearer) == NumPy::get().PyArray_Type_) {
    __builtin_prefetch(py::detail::array_proxy(nearer)->dimensions);
  }
}

// Points a Tensors at a user's arrays. `unwrap` makes an array of another object, such as a torch
// tensor, and `convert` copies or refuses an array that cannot be used as it is.
Tensors bind_arrays(Schema& schema, const py::list& objects, Indices chosen,
                    const py::object& unwrap, const py::object& convert, bool writable) {
  const std::vector<uint32_t> indices = schema.resolve(std::move(chosen));
  if (objects.size() != indices.size()) throw std::invalid_argument("one array for each tensor");
  Tensors tensors = no_arrays(schema, indices.size(), writable);
  for (size_t i = 0; i < indices.size(); ++i) {
    py::object array = objects[i];
    if (array.is_none()) continue;
    prefetch_after(objects, i);
    if (!NumPy::get().PyArray_Check_(array.ptr())) array = unwrap(array);
    if (!schema.usable(indices[i], array, writable)) {
      array = convert(indices[i], array);
      if (!schema.usable(indices[i], array, writable)) throw py::type_error("unusable array");
    }
    append(tensors, indices[i], array);
  }
  return tensors;
}

// bind_arrays for the usual model, which needs no Python: a list, or a dict with these names in
// this order, of arrays that can all be used as they are.
std::optional<Tensors> bind_plain(Schema& schema, py::handle model, const py::list& names,
                                  bool writable) {
  const size_t count = schema.layout->size();
  const bool is_list = PyList_CheckExact(model.ptr());
  if (!(is_list || PyDict_CheckExact(model.ptr())) || names.size() != count) return std::nullopt;
  Tensors tensors = no_arrays(schema, count, writable);
  if (py::len(model) != count) return std::nullopt;  // nothing below can run Python and change it
  Py_ssize_t position = 0;
  for (uint32_t index = 0; index < count; ++index) {
    PyObject *name = PyList_GET_ITEM(names.ptr(), index), *key = name, *array = nullptr;
    if (is_list) {
      prefetch_after(py::reinterpret_borrow<py::list>(model), index);
      array = PyList_GET_ITEM(model.ptr(), index);
    } else {
      PyDict_Next(model.ptr(), &position, &key, &array);
    }
    const bool named = key == name || (PyUnicode_CheckExact(key) && PyUnicode_CheckExact(name) &&
                                       PyUnicode_Compare(key, name) == 0);
    if (!named || !schema.usable(index, array, writable)) return std::nullopt;
    append(tensors, index, array);
  }
  return tensors;
}

Tensors empty_arrays(Schema& schema, Indices chosen) {
  const std::vector<uint32_t> indices = schema.resolve(std::move(chosen));
  Tensors tensors = no_arrays(schema, indices.size(), true);
  for (uint32_t index : indices) {
    append(tensors, index,
           make_array(schema.dtypes[index], schema.shapes[index], nullptr, {}, true));
  }
  return tensors;
}

// The tensors that lie in a buffer in the packed form: end to end, each padded to the alignment.
Tensors packed_in(Schema& schema, const py::buffer& buffer, Indices chosen) {
  std::vector<uint32_t> indices = schema.resolve(std::move(chosen));
  py::memoryview view(buffer);  // stops the buffer from being resized or freed
  const Py_buffer* memory = PyMemoryView_GET_BUFFER(view.ptr());
  if (!PyBuffer_IsContiguous(memory, 'C') ||
      static_cast<size_t>(memory->len) < schema.layout->packed_bytes(indices)) {
    throw std::invalid_argument("the buffer is smaller than its tensors");
  }
  return {schema.shared_from_this(),
          Views::packed(schema.layout, std::move(indices), static_cast<std::byte*>(memory->buf)),
          std::move(view), !memory->readonly};
}

py::list arrays(const py::object& self) {
  Tensors& tensors = self.cast<Tensors&>();
  if (tensors.of_arrays) return tensors.owner.attr("copy")();
  tensors.exposed = true;
  py::list result;
  for (size_t i = 0; i < tensors.views.size(); ++i) {
    const uint32_t index = tensors.views.indices[i];
    result.append(make_array(tensors.schema->dtypes[index], tensors.schema->shapes[index],
                             tensors.views.data[i], self, tensors.writable));
  }
  return result;
}

// The packed form as a list of byte arrays over the tensors' own memory, for a socket or a file.
// Tensors that adjoin share one array, and padding that their memory lacks gets an array of zeros.
py::list segments(const py::object& self) {
  const Tensors& tensors = self.cast<const Tensors&>();
  const py::dtype byte = py::dtype::of<uint8_t>();
  py::list result;
  std::byte *start = nullptr, *end = nullptr;
  const auto flush = [&] {
    if (end != start) result.append(make_array(byte, {end - start}, start, self, tensors.writable));
    start = end = nullptr;
  };
  for (size_t i = 0; i < tensors.views.size(); ++i) {
    const size_t bytes = tensors.views.tensor(i).bytes;
    if (tensors.views.data[i] != end) {
      flush();
      start = end = tensors.views.data[i];
    }
    end += tensors.of_arrays ? bytes : padded(bytes);
    if (tensors.of_arrays && bytes != padded(bytes)) {
      static const char kZeros[kAlignment] = {};
      flush();
      result.append(py::bytearray(kZeros, padded(bytes) - bytes));
    }
  }
  flush();
  return result;
}

// Whether each of `tensors` is at the same address as the same tensor of `others`.
bool lies_in(const Tensors& tensors, const Tensors& others) {
  Cursor cursor(others.views);
  for (size_t i = 0; i < tensors.views.size(); ++i) {
    std::byte* const* const found = cursor.find(tensors.views.indices[i]);
    if (!found || *found != tensors.views.data[i]) return false;
  }
  return true;
}

std::optional<uint32_t> scan_tensors(const Tensors& source, const Tensors* target, bool check) {
  const Views* to = target ? &target->for_writing() : nullptr;
  std::optional<uint32_t> refused;
  run_pass(source.bytes(), [&] { refused = scan(source.views, to, check); });
  return refused;
}

Tensors packed_copy(const Tensors& source) {
  const py::object zeros = py::module_::import("builtins").attr("bytearray")(source.bytes());
  Tensors copy = packed_in(*source.schema, zeros, source.views.indices);
  scan_tensors(source, &copy, false);
  return copy;
}

}  // namespace

std::vector<uint32_t> Schema::resolve(Indices indices) const {
  if (!indices) return layout->all();
  layout->check(*indices);
  return std::move(*indices);
}

bool Schema::usable(uint32_t index, py::handle object, bool writable) const {
  const NumPy& numpy = NumPy::get();
  if (!numpy.PyArray_Check_(object.ptr())) return false;
  const auto* array = py::detail::array_proxy(object.ptr());
  const int flags = NumPy::NPY_ARRAY_C_CONTIGUOUS_ | (writable ? NumPy::NPY_ARRAY_WRITEABLE_ : 0);
  const auto& shape = shapes[index];
  PyObject* const dtype = dtypes[index].ptr();
  return (array->flags & flags) == flags &&
         std::equal(shape.begin(), shape.end(), array->dimensions, array->dimensions + array->nd) &&
         (array->descr == dtype || numpy.PyArray_EquivTypes_(array->descr, dtype));
}

const Views& Tensors::for_writing() const {
  if (!writable) throw std::invalid_argument("the tensors are read-only");
  return views;
}

py::object make_array(const py::dtype& dtype, const std::vector<Py_intptr_t>& shape, void* data,
                      py::handle base, bool writable) {
  const NumPy& numpy = NumPy::get();
  // The two calls steal the references to the dtype and the base.
  auto array = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, dtype.inc_ref().ptr(), static_cast<int>(shape.size()), shape.data(),
      nullptr, data, data && writable ? NumPy::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
  if (!array || (data && numpy.PyArray_SetBaseObject_(array.ptr(), base.inc_ref().ptr()) != 0)) {
    throw py::error_already_set();
  }
  return array;
}

void bind_tensors(py::module_& module) {
  py::dict codes;
  for (uint8_t code = 0; code < std::size(kDTypeNames); ++code) codes[kDTypeNames[code]] = code;
  module.attr("DTYPES") = codes;

  py::class_<Tensors>(module, "Tensors")
      .def_readonly("writable", &Tensors::writable)
      .def_property_readonly("nbytes", [](const Tensors& self) { return self.bytes(); })
      .def_property_readonly("indices",
                             [](const Tensors& self) -> Indices {
                               if (self.views.size() == self.views.layout->size()) return {};
                               return self.views.indices;
                             })
      .def("__len__", [](const Tensors& self) { return self.views.size(); })
      .def("lies_in", lies_in)
      .def("packed_copy", packed_copy)
      .def("arrays", arrays)
      .def("crosses", [](const Tensors& self,
                         const Tensors& other) { return crosses(self.views, other.views); })
      .def("segments", segments)
      .def("copy_to", [](const Tensors& self, const Tensors& target,
                         bool check) { return scan_tensors(self, &target, check); })
      .def("first_refused", [](const Tensors& self) { return scan_tensors(self, nullptr, true); });

  py::class_<Schema, std::shared_ptr<Schema>>(module, "Layout")
      .def(py::init(&make_schema))
      .def("packed_bytes",
           [](const Schema& self, Indices indices) {
             return indices ? self.layout->packed_bytes(self.resolve(std::move(indices)))
                            : self.layout->bytes();
           })
      .def("bind", bind_arrays)
      .def("bind_plain", bind_plain)
      .def("empty", empty_arrays)
      .def("packed", packed_in);
}

}  // namespace gradpool::python
