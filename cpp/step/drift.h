// A DiLoCo worker's two passes: what it pushes, and what it does with the answer.
#pragma once

#include "store/views.h"

namespace gradpool {

// Gives each parameter of `target` its anchor less its current value, and each buffer its current
// value. Returns whether the result would pass `scan`'s check. Throws std::invalid_argument unless
// the other two have its tensors.
bool write_drift(const Views& anchors, const Views& current, const Views& target);

// Copies `source` into two places, reading it from memory only once. Throws std::invalid_argument
// unless both have its tensors.
void copy_to_both(const Views& source, const Views& first, const Views& second);

}  // namespace gradpool
