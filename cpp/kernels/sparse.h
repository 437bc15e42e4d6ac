// The kernel that SparseLoCo selects with. Like kernels.h, this holds plain data only, and its
// source is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradpool {

inline constexpr size_t kSparseBlock = 4096;

// One build of it.
struct SparseKernels {
  // Writes the increasing positions of the `kept` largest magnitudes among `count` values, with
  // 0 < kept <= count <= kSparseBlock. Ties go to the earlier position, and zeros are left out.
  // Returns how many it found. `positions` has room for `count`.
  size_t (*largest)(const float* values, size_t count, size_t kept, uint16_t* positions);
};

// The build that goes with kernels().
const SparseKernels& sparse_kernels();

}  // namespace gradpool
