// The fused pass, one element at a time in plain C++. Every instruction set must give its very
// bits, and so each other's. The Python tests compare the same arithmetic with torch.optim.
#pragma once

#include "kernels/kernels.h"

namespace gradpool {

// Returns the sum of the squared gradient, or without a rule of the combined values.
double reference_run(const Pass& pass, size_t begin, size_t end);

}  // namespace gradpool
