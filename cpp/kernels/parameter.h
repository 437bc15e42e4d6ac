// Reads a parameter's current value. Only for kernels.cpp.
#pragma once

#include "kernels/batch.h"
#include "kernels/simd.h"

namespace gradpool {
namespace {

// A half type's value comes from its float32 master wherever that still rounds to the parameter.
template <class Format>
GRADPOOL_INLINE auto read_parameter(auto at, const void* parameter,
                                    [[maybe_unused]] const void* master) {
  auto p = at.read(parameter);
  if constexpr (sizeof(typename Format::Scalar) != sizeof(typename Format::Stored)) {
    if (master) {
      const auto exact = at.read_wide(master);
      const auto rounded = Format::widen(Format::narrow(exact));
      p = GRADPOOL_EACH(bits_as<I32>(rounded.parts[i]) == bits_as<I32>(p.parts[i]) ? exact.parts[i]
                                                                                   : p.parts[i]);
    }
  }
  return p;
}

}  // namespace
}  // namespace gradpool
