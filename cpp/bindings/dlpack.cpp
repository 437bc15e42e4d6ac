// NumPy arrays over the memory of DLPack capsules.
//
// This is how torch tensors are read. Tensor.numpy() would make their storage unresizable for
// good, and numpy.from_dlpack is several times slower and lacks bfloat16.
#include "bindings/bindings.h"

namespace gradpool::python {
namespace {

// DLTensor, the first member of what a "dltensor" capsule points to. DLPack fixes this layout.
struct DLTensor {
  std::byte* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t dtype_code;
  uint8_t dtype_bits;
  uint16_t dtype_lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements; null is C order
  uint64_t byte_offset;
};

constexpr int32_t kCpu = 1, kPinnedCpu = 3;
constexpr int kMostDimensions = 64;

// The capsule is left unconsumed and becomes the array's base, so its own destructor frees it.
py::object array_over(const py::capsule& capsule, const py::dtype& dtype) {
  const auto* tensor = static_cast<DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw py::error_already_set();
  const Py_intptr_t item = dtype.itemsize();
  if ((tensor->device_type != kCpu && tensor->device_type != kPinnedCpu) ||
      tensor->dtype_bits * tensor->dtype_lanes != 8 * item || tensor->ndim > kMostDimensions ||
      dtype.has_fields() || dtype.kind() == 'O') {
    throw py::type_error("it is not a tensor of this dtype in host memory");
  }
  Py_intptr_t shape[kMostDimensions], strides[kMostDimensions];
  bool empty = false;
  for (int32_t i = 0; i < tensor->ndim; ++i) {
    shape[i] = tensor->shape[i];
    strides[i] = tensor->strides ? tensor->strides[i] * item : 0;
    empty |= shape[i] == 0;
  }
  if (!tensor->data && !empty) throw py::type_error("it has no memory of its own");

  using NumPy = py::detail::npy_api;
  const NumPy& numpy = NumPy::get();
  // The two calls steal the references to the dtype and the base.
  auto array = py::reinterpret_steal<py::object>(
      numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, dtype.inc_ref().ptr(), tensor->ndim, shape,
                                  tensor->strides && !empty ? strides : nullptr,
                                  empty ? nullptr : tensor->data + tensor->byte_offset,
                                  empty ? 0 : NumPy::NPY_ARRAY_WRITEABLE_, nullptr));
  if (!array || (!empty && numpy.PyArray_SetBaseObject_(array.ptr(), capsule.inc_ref().ptr()))) {
    throw py::error_already_set();
  }
  return array;
}

}  // namespace

void bind_dlpack(py::module_& module) { module.def("array_over", array_over); }

}  // namespace gradpool::python
