// Gradients for some rows of a table, and a step whose cost follows those rows.
//
// The rows that a round touches are gathered, with their optimizer state, into a short tensor. The
// usual fused pass steps that, and the result is scattered back.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "step/combination.h"
#include "step/step.h"
#include "store/patch_log.h"
#include "store/store.h"

namespace gradpool {

// Some rows of one tensor. Row r is `width` elements from element r * width - skip on. A shard's
// piece of a table can begin and end in mid-row; what lies outside the tensor is ignored.
struct RowSet {
  uint32_t tensor = 0;
  size_t width = 1, skip = 0;
  std::vector<int64_t> ids;

  // Throws std::invalid_argument unless the layout has the tensor, and it has every row.
  void check(const Layout& layout) const;
};

// A gradient that is zero outside some rows, whose ids are strictly increasing.
struct RowGradient : RowSet {
  const std::byte* values = nullptr;  // `width` elements of the tensor's type for each id
};

// A contribution with, beside its whole tensors, rows of others.
struct RowContribution : Contribution {
  std::vector<RowGradient> rows;
};

// Copies rows of `table`, in any order, to `out`. Elements outside the tensor come as zeros.
void take_rows(const Views& table, const RowSet& rows, std::byte* out);

// The distinct ids in increasing order, and for each of `ids` its position among them. None
// may be negative.
std::pair<std::vector<int64_t>, std::vector<size_t>> distinct_rows(const std::vector<int64_t>& ids);

// Closes a round of gradients as `apply` does, and publishes the store's next version. A table
// that some contribution holds whole is stepped whole. Otherwise only the rows of contributions
// with weight are, and the table's step count advances even if there are none.
double commit_rows(Store& store, const std::vector<RowContribution>& contributions,
                   const Accumulator* accumulator, Step step, std::optional<double> trim);

// Turns the passes over tables into passes over their touched rows. Only for `apply`.
class RowPasses {
 public:
  RowPasses(std::shared_ptr<const Layout> layout, const std::vector<RowContribution>& given);

  // The contributions to combine. A table's term stands for its RowGradient until `gather`.
  const std::vector<Contribution>& contributions() const { return contributions_; }

  // Finds the rows that the combination touches.
  Patches plan(const Combination& combination);

  // Points the passes at gathered rows. Returns a layout with the sizes that they then have.
  const Layout& gather(const std::vector<uint32_t>& indices, Scratch<Pass>& passes);

  // Writes the stepped rows and their state back. Never throws.
  void scatter() const;

 private:
  // What a round does to one table.
  struct Table {
    const RowSet* shape = nullptr;  // any of its gradients, for the width and the skip
    bool whole = false;             // some term is a whole tensor
    std::vector<int64_t> ids;       // otherwise, those of all terms
    Runs runs;                      // one for each id
    size_t count = 0;               // the elements that are stepped
    std::vector<Term> terms;
    void* output = nullptr;

    // Where run i begins among the gathered elements. Only the first and the last can be short.
    size_t start_of(size_t i) const { return i ? runs[0].count + (i - 1) * shape->width : 0; }
  };
  // Gathered rows, and the array that they go back to.
  struct Gathered {
    const Table* table;
    size_t item;
    const std::byte* rows;
    std::byte* array;
  };
  // Spares a vector the clearing of its memory.
  struct UnsetByte {
    UnsetByte() {}
    std::byte value;
  };

  void replace_terms(Table& table, const Tensor& tensor, Pass& pass);
  std::byte* gathered(const Table& table, size_t item, const void* from, void* back_to);
  std::byte* scratch(size_t bytes);
  std::byte* zeros(size_t bytes);

  std::shared_ptr<const Layout> layout_;
  std::deque<Views> views_;
  std::vector<Contribution> contributions_;
  std::map<const void*, const RowGradient*> gradients_;  // by the data of their terms
  std::map<uint32_t, Table> tables_;
  std::optional<Layout> sizes_;
  std::vector<Gathered> gathered_;
  std::deque<Scratch<UnsetByte>> small_;
  std::vector<std::shared_ptr<Region>> large_;
};

}  // namespace gradpool
