#include "step/drift.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool {
namespace {

constexpr size_t kBlockBytes = 32 << 10;  // so that the second kernel finds a block in the cache

// The tensors of `views` that `wanted` has.
Views those_of(const Views& wanted, const Views& views) {
  if (!views.layout->matches(*wanted.layout)) {
    throw std::invalid_argument("the tensors are of different models");
  }
  return views.select(wanted.indices);
}

// Calls body(position, offset, bytes, stream) for each block of a pass over three sets of tensors.
template <class Body>
void for_each_block(const Views& views, Body&& body) {
  Work work(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    work.add(views.tensor(i).count, 3 * item_size(views.tensor(i).dtype));
  }
  work.run([&](size_t i, size_t begin, size_t end) {
    const Tensor& tensor = views.tensor(i);
    const bool stream = worth_streaming(work.bytes()) && long_enough_to_stream(tensor.bytes);
    const size_t size = item_size(tensor.dtype);
    for (size_t at = begin * size; at < end * size; at += kBlockBytes) {
      body(i, at, std::min(kBlockBytes, end * size - at), stream);
    }
    return 0.0;
  });
}

}  // namespace

bool write_drift(const Views& anchors, const Views& current, const Views& target) {
  const Views before = those_of(target, anchors), now = those_of(target, current);
  std::atomic<bool> passes{true};
  for_each_block(target, [&](size_t i, size_t at, size_t bytes, bool stream) {
    const Tensor& tensor = target.tensor(i);
    alignas(64) std::byte difference[kBlockBytes];
    if (!tensor.buffer) {
      const Term terms[] = {{before.data[i] + at, 1}, {now.data[i] + at, -1}};
      void* const output = difference;
      kernels().run({.dtype = tensor.dtype,
                     .terms = terms,
                     .term_count = 2,
                     .outputs = &output,
                     .output_count = 1},
                    0, bytes / item_size(tensor.dtype));
    }
    const std::byte* const drift = tensor.buffer ? now.data[i] + at : difference;
    if (!kernels().scan(tensor.dtype, check_for(tensor), drift, target.data[i] + at, bytes,
                        stream)) {
      passes = false;
    }
  });
  return passes;
}

void copy_to_both(const Views& source, const Views& first, const Views& second) {
  const Views targets[] = {those_of(source, first), those_of(source, second)};
  for_each_block(source, [&](size_t i, size_t at, size_t bytes, bool stream) {
    for (const Views& target : targets) {
      if (target.data[i] == source.data[i]) continue;
      kernels().scan(DType::kUInt8, Check::kNothing, source.data[i] + at, target.data[i] + at,
                     bytes, stream);
    }
  });
}

}  // namespace gradpool
