#include "step/drift.h"

#include <cstring>
#include <stdexcept>

#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool {

void write_drift(const Views& anchors, const Views& current, const Views& target) {
  if (!anchors.layout->matches(*target.layout) || !current.layout->matches(*target.layout)) {
    throw std::invalid_argument("the tensors are of different models");
  }
  const Views before = anchors.select(target.indices), now = current.select(target.indices);
  Work work(target.size());
  for (size_t i = 0; i < target.size(); ++i) {
    work.add(target.tensor(i).count, 3 * item_size(target.tensor(i).dtype));
  }
  work.run([&](size_t i, size_t begin, size_t end) {
    const Tensor& tensor = target.tensor(i);
    if (const size_t size = item_size(tensor.dtype); tensor.buffer) {
      std::memmove(target.data[i] + begin * size, now.data[i] + begin * size, (end - begin) * size);
      return 0.0;
    }
    const Term terms[] = {{before.data[i], 1}, {now.data[i], -1}};
    void* const output = target.data[i];
    return kernels().run(
        {.dtype = tensor.dtype,
         .terms = terms,
         .term_count = 2,
         .outputs = &output,
         .output_count = 1,
         .stream = worth_streaming(work.bytes()) && long_enough_to_stream(tensor.bytes)},
        begin, end);
  });
}

}  // namespace gradpool
