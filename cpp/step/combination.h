// The weighted mean of a round's contributions, as the terms of a fused pass for each tensor.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/scratch.h"
#include "store/region.h"
#include "store/views.h"

namespace gradpool {

// Sums of weights are kept in a type whose range no sum of doubles leaves.
using Weight = long double;

struct Contribution {
  const Views* tensors;
  double weight = 1;   // finite and not negative
  double damping = 1;  // in [0, 1]; buffers are not damped
};

// Contributions added up as they arrive, in memory that does not grow with their number. Not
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
  struct Sum {
    bool held = false, resident = false;
    Weight weight = 0;  // of the contributions that held the tensor
    Weight scale = 1;   // the power of two by which the stored sum is multiplied
  };

  std::shared_ptr<const Layout> layout_;
  std::shared_ptr<Region> memory_;  // in the wide types
  std::vector<Sum> sums_;
  std::vector<uint32_t> held_;
  Weight weight_ = 0, withheld_ = 0;
  size_t count_ = 0, resident_bytes_ = 0;
};

// Borrows its arguments. Weights are scaled by a power of two, which is exact, so that their sum is
// near 1: huge or tiny weights then neither overflow nor vanish in float32, and a mean of small
// integers comes out exact.
class Combination {
 public:
  struct Item {
    uint32_t index;
    size_t first_term, term_count;
    double divisor;
    double keep;    // the weight that damping took from the contributions, on the terms' scale
    Weight weight;  // of the contributions that hold the tensor
    Weight scale;
  };

  enum class Mode {
    kMean,  // leaves out the tensors that no weight stands behind
    kSum,   // the same without the division; float buffers still take the mean
    kAccumulate,
  };

  // Terms follow the order of `contributions`, after the accumulator's if there is one.
  Combination(std::shared_ptr<const Layout> layout, const std::vector<Contribution>& contributions,
              const Accumulator* accumulator, Mode mode);

  const std::shared_ptr<const Layout>& layout() const { return layout_; }
  const std::vector<uint32_t>& indices() const { return indices_; }
  const Scratch<Item>& items() const { return items_; }

  // A pass that computes an item, with no outputs yet.
  Pass pass(const Item& item) const;

  Weight weight() const { return weight_; }
  Weight withheld() const { return withheld_; }

 private:
  std::shared_ptr<const Layout> layout_;
  std::vector<uint32_t> indices_;
  Scratch<Item> items_;  // one for each index
  Scratch<Term> terms_;
  Weight weight_ = 0, withheld_ = 0;
};

// Runs passes, one for each of `indices`, over the pool. Integer tensors take the maximum of their
// terms. Returns the sum of what the kernels return.
double run_passes(const Layout& layout, const std::vector<uint32_t>& indices,
                  Scratch<Pass>& passes);

}  // namespace gradpool
