// What a DiLoCo worker pushes.
#pragma once

#include "store/views.h"

namespace gradpool {

// Gives each parameter of `target` its anchor less its current value, and each buffer its current
// value. Throws std::invalid_argument unless the other two have its tensors.
void write_drift(const Views& anchors, const Views& current, const Views& target);

}  // namespace gradpool
