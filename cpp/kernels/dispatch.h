// Chooses among the builds of the kernels at run time.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/kernels.h"

namespace gradpool {

// The builds this processor can run, from the baseline to the widest.
const std::vector<const Kernels*>& available_kernels();

// The build in use: the widest, unless another was selected.
const Kernels& kernels();

// Throws std::invalid_argument, listing the choices, unless that build is available.
void select_kernels(std::string_view name);

// Whether a pass that moves this many bytes should write past the cache. Streaming saves reading
// each line before it is overwritten, and loses when the next reader would have found it cached.
inline bool worth_streaming(size_t bytes) { return bytes >= (size_t{32} << 20); }

// Whether one tensor of such a pass is large enough to pay for the fence that ends its streaming.
inline bool long_enough_to_stream(size_t bytes) { return bytes >= (size_t{16} << 10); }

}  // namespace gradpool
