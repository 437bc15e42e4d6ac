// Splits large passes over a few threads of our own, which sleep when idle and survive a fork.
// OpenMP would fight PyTorch's copy of itself.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "kernels/scratch.h"

namespace gradpool {

// The most threads a pass uses, the caller's included. Starts as the number of usable cores, up
// to eight: memory bandwidth is spent by then.
size_t num_threads();
void set_num_threads(size_t count);

// Calls body(0) ... body(count - 1) in any order, and returns when all have returned. The caller
// works too, and works alone while the pool serves another. `body` must not throw.
void parallel_for(size_t count, const std::function<void(size_t)>& body);

// A loop over many tensors ("items"), cut into pieces of similar cost for the threads: large
// tensors are split and small ones batched. The cuts do not depend on the number of threads, so
// neither does any result.
class Work {
 public:
  explicit Work(size_t expected_items = 0) { ranges_.reserve(expected_items); }

  // Adds the next item: `count` elements, each of which moves `bytes_each` bytes.
  void add(size_t count, size_t bytes_each);

  size_t bytes() const { return bytes_; }

  // Returns the sum, in a fixed order, of body(item, begin, end) over ranges that cover every item.
  double run(const std::function<double(size_t, size_t, size_t)>& body) const;

 private:
  struct Range {
    size_t item, begin, end;
  };
  Scratch<Range> ranges_;
  std::vector<size_t> cuts_;  // the ranges at which a new piece starts
  size_t items_ = 0, bytes_ = 0, piece_bytes_ = 0;
};

}  // namespace gradpool
