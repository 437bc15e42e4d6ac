// Runs the fused passes of many tensors on the thread pool.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/scratch.h"
#include "store/layout.h"

namespace gradpool {

// Runs the passes, one for each of `indices`. Integer tensors take the maximum of their terms.
// Returns the sum of what Kernels::run returns. Throws only before anything is written.
double run_passes(const Layout& layout, const std::vector<uint32_t>& indices,
                  Scratch<Pass>& passes);

// A Euclidean norm as a product, because that of finite float64 values can be too large for one.
struct Norm {
  double scaled = 0;
  double unit = 1;  // a power of two, and 1 for all but extreme norms

  double value() const { return scaled * unit; }
};

// The norm of the gradients that the passes would step on, buffers aside. Writes nothing, and has
// the same bits on every instruction set and with any number of threads.
Norm gradient_norm(const Layout& layout, const std::vector<uint32_t>& indices,
                   const Scratch<Pass>& passes);

}  // namespace gradpool
