// Python's view of cpp/step/rows.h: reading, summing and stepping some rows of a table.
#include "step/rows.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "bindings/bindings.h"
#include "kernels/float_mode.h"

namespace gradpool::python {
namespace {

// The memory of a contiguous array of exactly `count` rows of `row_bytes`.
const std::byte* rows_in(const py::array& array, size_t count, size_t row_bytes) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, row_bytes, &bytes) ||
      static_cast<size_t>(array.nbytes()) != bytes || !(array.flags() & py::array::c_style)) {
    throw std::invalid_argument("an array of rows has the wrong size or order");
  }
  return static_cast<const std::byte*>(array.data());
}

// A copy, which nobody can change after it has been checked.
std::vector<int64_t> ids_in(const py::array& array) {
  if (!array.dtype().equal(py::dtype::of<int64_t>())) throw py::type_error("ids must be int64");
  std::vector<int64_t> ids(array.size());
  const std::byte* const from = rows_in(array, ids.size(), sizeof(int64_t));
  if (!ids.empty()) std::memcpy(ids.data(), from, ids.size() * sizeof(int64_t));
  return ids;
}

// Reads (tensor, skip, ids, values), where `values` has a row for each id.
RowGradient rows_of(const py::handle given, const Layout& layout) {
  const auto [tensor, skip, ids, values] =
      given.cast<std::tuple<uint32_t, size_t, py::array, py::array>>();
  if (!PyTuple_Check(given.ptr()) || !values.is(given[py::int_(3)]) || values.ndim() != 2) {
    throw py::type_error("expected a tuple that ends in an array of two dimensions");
  }
  RowGradient rows{{tensor, static_cast<size_t>(values.shape(1)), skip, ids_in(ids)}};
  rows.check(layout);
  rows.values = rows_in(values, rows.ids.size(), rows.width * item_size(layout[tensor].dtype));
  return rows;
}

void take(const Tensors& table, const py::tuple& wanted) {
  const RowGradient rows = rows_of(wanted, *table.views.layout);
  auto out = wanted[3].cast<py::array>();
  auto* const to = static_cast<std::byte*>(out.mutable_data());
  run_pass(out.nbytes(), [&] { take_rows(table.views, rows, to); });
}

// The distinct ids in increasing order, and the sum of each one's rows in the order given.
template <class T>
py::tuple sum_rows(const py::array& ids, const py::array_t<T, py::array::c_style>& values) {
  if (values.ndim() != 2) throw std::invalid_argument("rows have two dimensions");
  const std::vector<int64_t> given = ids_in(ids);
  const size_t width = values.shape(1);
  const std::byte* const from = rows_in(values, given.size(), width * sizeof(T));
  const auto found = distinct_rows(given);
  const std::vector<int64_t>& distinct = found.first;
  py::array_t<T> sums({distinct.size(), width});
  T* const to = sums.mutable_data();
  std::vector<bool> begun(distinct.size());
  run_pass(values.nbytes(), [&] {
    for (size_t i = 0; i < given.size(); ++i) {
      const size_t position = found.second[i];
      T* const sum = to + position * width;
      const std::byte* const row = from + i * width * sizeof(T);
      if (!begun[position]) {
        begun[position] = true;
        std::memcpy(sum, row, width * sizeof(T));
        continue;
      }
      for (size_t k = 0; k < width; ++k) {
        T value;
        std::memcpy(&value, row + k * sizeof(T), sizeof(T));  // it may be unaligned
        sum[k] += value;
      }
    }
  });
  return py::make_tuple(py::array_t<int64_t>(distinct.size(), distinct.data()), sums);
}

// Closes a round of (tensors, weight, damping, rows). Tensors that are None are in the accumulator.
// All are tuples, not lists, so that no other thread can free an array while the GIL is released.
double commit(BoundStore& bound, const py::tuple& given, const Accumulator* accumulator,
              const Rules& rules, OptimizerState& state, std::optional<double> clip_norm,
              std::optional<double> trim) {
  if (trim && accumulator) throw std::invalid_argument("a running sum cannot be trimmed");
  const Views nothing{bound.store->layout(), {}, {}};
  std::vector<RowContribution> contributions;
  for (py::handle item : given) {
    if (!PyTuple_Check(item.ptr()) || !PyTuple_Check(py::object(item[py::int_(3)]).ptr())) {
      throw py::type_error("expected (tensors, weight, damping, rows)");
    }
    const auto parts = py::reinterpret_borrow<py::tuple>(item);
    const bool summed = parts[0].is_none();
    RowContribution& each = contributions.emplace_back();
    each.tensors = summed ? &nothing : &parts[0].cast<const Tensors&>().views;
    each.weight = parts[1].cast<double>();
    each.damping = parts[2].cast<double>();
    each.counted = summed;
    for (py::handle rows : parts[3]) each.rows.push_back(rows_of(rows, *nothing.layout));
  }
  double norm = 0;
  without_gil([&] {  // even for a few rows, since the first commit copies their table
    const DefaultFloatMode float_mode;
    norm = commit_rows(*bound.store, contributions, accumulator, {&rules, &state, false, clip_norm},
                       trim);
  });
  return norm;
}

}  // namespace

void bind_rows(py::module_& module) {
  module.def("take_rows", take);
  module.def("sum_rows", sum_rows<float>, py::arg("ids"), py::arg("values").noconvert());
  module.def("sum_rows", sum_rows<double>, py::arg("ids"), py::arg("values").noconvert());
  module.def("commit_rows", commit);
}

}  // namespace gradpool::python
