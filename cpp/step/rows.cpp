#include "step/rows.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <iterator>
#include <numeric>
#include <stdexcept>

#include "kernels/dispatch.h"

namespace gradpool {
namespace {

constexpr size_t kWidest = size_t{1} << 40;      // the largest model, in bytes
constexpr size_t kLazyBytes = size_t{32} << 20;  // larger scratch costs memory only where written

// The elements of a row that lie in the tensor.
Run run_of(const RowSet& rows, int64_t id, const Tensor& tensor) {
  const size_t start = static_cast<size_t>(id) * rows.width;
  const size_t begin = std::max(start, rows.skip) - rows.skip;
  return {begin, std::min(start + rows.width - rows.skip, tensor.count) - begin};
}

// How many of a row's elements come before the tensor.
size_t cut_from(const RowSet& rows, int64_t id) { return id == 0 ? rows.skip : 0; }

Runs runs_of(const RowSet& rows, const std::vector<int64_t>& ids, const Tensor& tensor) {
  Runs runs;
  runs.reserve(ids.size());
  for (int64_t id : ids) runs.push_back(run_of(rows, id, tensor));
  return runs;
}

// sum += term, over `count` elements. The sum is in the wide type.
void add_to(std::byte* sum, Term term, DType dtype, size_t count) {
  const Term terms[] = {{sum, 1, true}, term};
  void* const output = sum;
  Pass pass;
  pass.dtype = dtype;
  pass.terms = terms;
  pass.term_count = 2;
  pass.outputs = &output;
  pass.output_count = 1;
  pass.wide_outputs = true;
  kernels().run(pass, 0, count);
}

}  // namespace

void RowSet::check(const Layout& layout) const {
  if (tensor >= layout.size() || width > kWidest || skip >= width) {
    throw std::invalid_argument("rows of an impossible table");
  }
  const size_t count = layout[tensor].count;
  const size_t height = count ? (skip + count + width - 1) / width : 0;
  for (int64_t id : ids) {
    if (id < 0 || static_cast<size_t>(id) >= height) {
      throw std::invalid_argument("a row is outside its table");
    }
  }
}

void take_rows(const Views& table, const RowSet& rows, std::byte* out) {
  rows.check(*table.layout);
  const Tensor& tensor = (*table.layout)[rows.tensor];
  const std::byte* const from = Cursor(table).at(rows.tensor);
  const size_t item = item_size(tensor.dtype), row_bytes = rows.width * item;
  for_each_run(runs_of(rows, rows.ids, tensor), item, from, [&](size_t i, size_t at, size_t bytes) {
    std::byte* const row = out + i * row_bytes;
    if (bytes != row_bytes) std::memset(row, 0, row_bytes);
    std::memcpy(row + cut_from(rows, rows.ids[i]) * item, from + at, bytes);
  });
}

std::pair<std::vector<int64_t>, std::vector<size_t>> distinct_rows(
    const std::vector<int64_t>& ids) {
  std::vector<std::pair<int64_t, size_t>> sorted(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) sorted[i] = {ids[i], i};
  // A radix sort, a byte at a time: random ids would make a comparison sort mispredict its
  // branches.
  uint64_t bits = 0;
  for (int64_t id : ids) bits |= static_cast<uint64_t>(id);
  auto next = sorted;
  for (int shift = 0; shift < 64 && bits >> shift; shift += 8) {
    const auto digit = [&](int64_t id) { return static_cast<uint64_t>(id) >> shift & 0xff; };
    size_t starts[257] = {};
    for (int64_t id : ids) ++starts[digit(id) + 1];
    std::partial_sum(starts, starts + 257, starts);
    for (const auto& each : sorted) next[starts[digit(each.first)]++] = each;
    sorted.swap(next);
  }
  std::vector<int64_t> distinct;
  std::vector<size_t> positions(ids.size());
  for (const auto& [id, i] : sorted) {
    if (distinct.empty() || distinct.back() != id) distinct.push_back(id);
    positions[i] = distinct.size() - 1;
  }
  return {std::move(distinct), std::move(positions)};
}

double commit_rows(Store& store, const std::vector<RowContribution>& contributions,
                   const Accumulator* accumulator, Step step, std::optional<double> trim) {
  if (!step.rules || step.parameters) throw std::invalid_argument("rows are only gradients");
  const auto& layout = store.layout();
  RowPasses rows(layout, contributions);
  const Combination combination =
      trim ? Combination(layout, rows.contributions(), {*trim, false})
           : Combination(layout, rows.contributions(), accumulator, Combination::Mode::kMean);
  step.rows = &rows;
  double norm = 0;
  const auto write = [&](const Views& current, const Views& next) {
    norm = apply(combination, step, &current, {&next});
  };
  store.commit(combination.indices(), write, 1, rows.plan(combination));
  return norm;
}

RowPasses::RowPasses(std::shared_ptr<const Layout> layout,
                     const std::vector<RowContribution>& given)
    : layout_(std::move(layout)) {
  for (const RowContribution& each : given) {
    Views& views = views_.emplace_back(*each.tensors);
    for (const RowGradient& rows : each.rows) {
      rows.check(*layout_);
      const auto place = std::lower_bound(views.indices.begin(), views.indices.end(), rows.tensor);
      const RowSet*& shape = tables_[rows.tensor].shape;
      if (!shape) shape = &rows;
      if ((*layout_)[rows.tensor].buffer || shape->width != rows.width ||
          shape->skip != rows.skip || (place != views.indices.end() && *place == rows.tensor) ||
          std::ranges::adjacent_find(rows.ids, std::greater_equal()) != rows.ids.end()) {
        throw std::invalid_argument("impossible rows");
      }
      auto* const stand_in = reinterpret_cast<std::byte*>(const_cast<RowGradient*>(&rows));
      gradients_[stand_in] = &rows;
      views.data.insert(views.data.begin() + (place - views.indices.begin()), stand_in);
      views.indices.insert(place, rows.tensor);
    }
    contributions_.emplace_back(each).tensors = &views;
  }
}

Patches RowPasses::plan(const Combination& combination) {
  Patches patches;
  for (const Combination::Item& item : combination.items()) {
    const auto found = tables_.find(item.index);
    if (found == tables_.end()) continue;
    Table& table = found->second;
    const Pass pass = combination.pass(item);
    for (size_t k = 0; k < pass.term_count; ++k) {
      if (const auto rows = gradients_.find(pass.terms[k].data); rows != gradients_.end()) {
        const std::vector<int64_t>& ids = rows->second->ids;
        table.ids.insert(table.ids.end(), ids.begin(), ids.end());
      } else if (pass.terms[k].data) {
        table.whole = true;
      }
    }
    const Tensor& tensor = (*layout_)[item.index];
    if (table.whole) {
      table.count = tensor.count;
      continue;
    }
    if (pass.term_count > 1) {
      std::ranges::sort(table.ids);
      table.ids.erase(std::unique(table.ids.begin(), table.ids.end()), table.ids.end());
    }
    patches[item.index] = table.runs = runs_of(*table.shape, table.ids, tensor);
    for (const Run& run : table.runs) table.count += run.count;
  }
  return patches;
}

const Layout& RowPasses::gather(const std::vector<uint32_t>& indices, Scratch<Pass>& passes) {
  std::vector<Tensor> sizes;
  sizes.reserve(layout_->size());
  for (uint32_t index : layout_->all()) sizes.push_back((*layout_)[index]);
  for (size_t i = 0; i < indices.size(); ++i) {
    const auto found = tables_.find(indices[i]);
    if (found == tables_.end()) continue;
    Table& table = found->second;
    Pass& pass = passes[i];
    replace_terms(table, (*layout_)[indices[i]], pass);
    if (table.whole) continue;
    sizes[indices[i]].count = table.count;
    table.output = gathered(table, item_size(pass.dtype), pass.parameter, pass.outputs[0]);
    pass.parameter = table.output;
    pass.outputs = &table.output;
    const size_t wide = wide_size(pass.dtype);
    for (void*& state : pass.state) {
      if (state) state = gathered(table, wide, state, state);
    }
    if (pass.master) pass.master = gathered(table, wide, pass.master, pass.master);
  }
  return sizes_.emplace(std::move(sizes));
}

void RowPasses::scatter() const {
  for (const Gathered& each : gathered_) {
    for_each_run(each.table->runs, each.item, each.array, [&](size_t i, size_t at, size_t bytes) {
      std::memcpy(each.array + at, each.rows + each.table->start_of(i) * each.item, bytes);
    });
  }
}

// Gives the pass terms that cover all the elements that it steps. A mean adds its RowGradients into
// one term, so that many workers cost the sum of their rows. A trimmed mean needs each by itself.
void RowPasses::replace_terms(Table& table, const Tensor& tensor, Pass& pass) {
  const size_t item = item_size(tensor.dtype), wide = wide_size(tensor.dtype);
  const size_t width = table.shape->width;
  const size_t cut = table.ids.empty() ? 0 : cut_from(*table.shape, table.ids[0]);
  std::byte* sum = nullptr;
  for (size_t k = 0; k < pass.term_count; ++k) {
    const Term term = pass.terms[k];
    const auto found = gradients_.find(term.data);
    if (found == gradients_.end()) {
      table.terms.push_back(term);
      continue;
    }
    const RowGradient& rows = *found->second;
    if (!table.whole && rows.ids.size() == table.ids.size()) {
      table.terms.push_back({rows.values + cut * item, term.coefficient});
      continue;
    }
    std::byte* const own = pass.trims ? zeros(table.count * item) : nullptr;
    if (own) {
      table.terms.push_back({own, term.coefficient});
    } else if (!sum) {
      table.terms.push_back({sum = zeros(table.count * wide), 1, true});
    }
    auto place = table.ids.begin();
    for (size_t r = 0; r < rows.ids.size(); ++r) {
      const Run run = run_of(rows, rows.ids[r], tensor);
      size_t at = run.begin;
      if (!table.whole) {
        place = std::lower_bound(place, table.ids.end(), rows.ids[r]);
        at = std::max(static_cast<size_t>(place - table.ids.begin()) * width, cut) - cut;
      }
      const std::byte* const from = rows.values + (r * width + cut_from(rows, rows.ids[r])) * item;
      if (own) {
        std::memcpy(own + at * item, from, run.count * item);
      } else {
        add_to(sum + at * wide, {from, term.coefficient}, tensor.dtype, run.count);
      }
    }
  }
  pass.terms = table.terms.data();
  pass.term_count = table.terms.size();
}

// The table's touched rows of the array `from`, which `scatter` will write to `back_to`.
std::byte* RowPasses::gathered(const Table& table, size_t item, const void* from, void* back_to) {
  const auto* const array = static_cast<const std::byte*>(from);
  std::byte* const rows = scratch(table.count * item);
  for_each_run(table.runs, item, array, [&](size_t i, size_t at, size_t bytes) {
    std::memcpy(rows + table.start_of(i) * item, array + at, bytes);
  });
  gathered_.push_back({&table, item, rows, static_cast<std::byte*>(back_to)});
  return rows;
}

// Memory that lasts as long as this object. Never null.
std::byte* RowPasses::scratch(size_t bytes) {
  if (bytes >= kLazyBytes) return large_.emplace_back(Region::allocate(bytes))->data();
  return reinterpret_cast<std::byte*>(small_.emplace_back(std::max<size_t>(bytes, 1)).data());
}

std::byte* RowPasses::zeros(size_t bytes) {
  std::byte* const memory = scratch(bytes);
  if (bytes < kLazyBytes) std::memset(memory, 0, bytes);
  return memory;
}

}  // namespace gradpool
