// How a round's contributions are combined: as a weighted mean, a sum or a trimmed mean.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/scratch.h"
#include "store/region.h"
#include "store/views.h"

namespace gradpool {

// Sums of weights are kept in a type whose range no sum of doubles leaves.
using Weight = long double;

// One worker's gradients or parameters, for some or all of a model's tensors.
struct Contribution {
  const Views* tensors;
  double weight = 1;     // finite and not negative
  double damping = 1;    // in [0, 1]; buffers are not damped
  bool counted = false;  // its weight is in the accumulator's already
};

// Asks for a trimmed mean. Of an element's n values, the int(fraction * n) lowest and as many
// highest are dropped, but one or two always remain: 0.5 gives the median.
struct Trimming {
  double fraction = 0;
  // The contributions are parameters: damping blends in the current ones, and a missing tensor has
  // no say, where a missing gradient counts as zeros.
  bool parameters = false;
};

// A running weighted sum of contributions, whose memory does not grow with their number. Not
// thread-safe.
class Accumulator {
 public:
  explicit Accumulator(std::shared_ptr<const Layout> layout);

  // Changes nothing if it throws.
  void add(const Contribution& contribution);
  void clear();
  size_t count() const { return count_; }  // contributions since the last clear
  size_t resident_bytes() const { return resident_bytes_; }

 private:
  friend class Combination;
  // What is known of one tensor's sum.
  struct Sum {
    bool held = false;      // by a contribution since the last clear
    bool resident = false;  // its memory has been written
    Weight weight = 0;      // of the contributions that held the tensor
    Weight scale = 1;       // the power of two by which the stored sum is multiplied
  };

  std::shared_ptr<const Layout> layout_;
  std::shared_ptr<Region> memory_;    // in the wide types
  std::vector<Sum> sums_;             // by tensor
  std::vector<uint32_t> held_;        // the tensors that have a sum
  Weight weight_ = 0, withheld_ = 0;  // as Combination's
  size_t count_ = 0, resident_bytes_ = 0;
};

// The plan for combining contributions: for each tensor, the terms of its fused pass. It points
// into the contributions' memory, and computes nothing itself.
//
// Weights are scaled by a power of two, which is exact, so that their sum is near 1: huge or tiny
// weights then neither overflow nor vanish in float32, and a mean of small integers comes out
// exact.
class Combination {
 public:
  // The plan for one tensor.
  struct Item {
    uint32_t index;
    size_t first_term, term_count;
    double divisor;
    double keep;    // the weight that damping took from the contributions, on the terms' scale
    Weight weight;  // of the contributions that hold the tensor
    Weight scale;   // the power of two by which weights were multiplied
  };

  enum class Mode {
    kMean,        // has no item at all if the weights sum to 0, nor one for a buffer whose own do
    kSum,         // the same without the division; float buffers still take the mean
    kAccumulate,  // the accumulator's next sum, for the contributions' tensors only
  };

  // Terms follow the order of `contributions`, after the accumulator's if there is one.
  Combination(std::shared_ptr<const Layout> layout, const std::vector<Contribution>& contributions,
              const Accumulator* accumulator, Mode mode);

  // A trimmed mean of the damped contributions, whatever their weights. A buffer's is undamped and
  // over the contributions that hold it.
  Combination(std::shared_ptr<const Layout> layout, const std::vector<Contribution>& contributions,
              Trimming trimming);

  const std::shared_ptr<const Layout>& layout() const { return layout_; }
  const std::vector<uint32_t>& indices() const { return indices_; }
  const Scratch<Item>& items() const { return items_; }

  // A pass that computes an item, with no outputs yet.
  Pass pass(const Item& item) const;

  Weight weight() const { return weight_; }      // of all contributions
  Weight withheld() const { return withheld_; }  // the part of that which damping took away

 private:
  std::shared_ptr<const Layout> layout_;
  std::vector<uint32_t> indices_;
  Scratch<Item> items_;  // one for each index
  Scratch<Term> terms_;
  std::optional<Trimming> trimming_;
  Weight weight_ = 0, withheld_ = 0;
};

}  // namespace gradpool
