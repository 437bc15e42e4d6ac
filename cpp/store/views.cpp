#include "store/views.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "kernels/dispatch.h"
#include "kernels/pool.h"

namespace gradpool {

Views Views::packed(std::shared_ptr<const Layout> layout, std::vector<uint32_t> indices,
                    std::byte* base) {
  Views views{std::move(layout), std::move(indices), {}};
  views.data.reserve(views.size());
  for (size_t i = 0; i < views.size(); ++i) {
    views.data.push_back(base);
    base += padded(views.tensor(i).bytes);
  }
  return views;
}

Views Views::select(const std::vector<uint32_t>& wanted) const {
  Views views{layout, wanted, {}};
  views.data.reserve(wanted.size());
  Cursor cursor(*this);
  for (uint32_t index : wanted) views.data.push_back(cursor.at(index));
  return views;
}

std::byte* const* Cursor::find(uint32_t index) {
  const std::vector<uint32_t>& indices = views_->indices;
  if (position_ < indices.size() && indices[position_] < index) {
    position_ =
        std::lower_bound(indices.begin() + position_, indices.end(), index) - indices.begin();
  }
  if (position_ == indices.size() || indices[position_] != index) return nullptr;
  return &views_->data[position_++];
}

std::byte* Cursor::at(uint32_t index) {
  std::byte* const* found = find(index);
  if (!found) throw std::invalid_argument("a needed tensor is missing");
  return *found;
}

bool crosses(const Views& output, const Views& input) {
  struct Span {
    uintptr_t begin;
    uint32_t index;
    bool written;
    uintptr_t end;
    auto operator<=>(const Span&) const = default;
  };
  std::vector<Span> spans;
  spans.reserve(output.size() + input.size());
  for (const bool written : {false, true}) {
    const Views& views = written ? output : input;
    for (size_t i = 0; i < views.size(); ++i) {
      const uintptr_t begin = reinterpret_cast<uintptr_t>(views.data[i]);
      const size_t bytes = views.tensor(i).bytes;
      if (bytes) spans.push_back({begin, views.indices[i], written, begin + bytes});
    }
  }
  std::sort(spans.begin(), spans.end());

  uintptr_t read_end = 0, written_end = 0;
  for (size_t i = 0; i < spans.size(); ++i) {
    const Span& span = spans[i];
    const bool in_place = i + 1 < spans.size() && spans[i + 1].begin == span.begin &&
                          spans[i + 1].index == span.index;
    const bool reads = !span.written, writes = span.written || in_place;
    if ((reads && span.begin < written_end) || (writes && span.begin < read_end)) return true;
    if (reads) read_end = std::max(read_end, span.end);
    if (writes) written_end = std::max(written_end, span.end);
    i += in_place;
  }
  return false;
}

std::optional<uint32_t> scan(const Views& source, const Views* target, bool check) {
  if (target && !target->layout->matches(*source.layout)) {
    throw std::invalid_argument("the tensors are of different models");
  }
  std::optional<Views> selected;
  if (target && target->indices != source.indices) {
    target = &selected.emplace(target->select(source.indices));
  }
  Work work(source.size());
  for (size_t i = 0; i < source.size(); ++i) work.add(source.tensor(i).bytes, target ? 2 : 1);

  const bool stream = target && worth_streaming(work.bytes());
  const auto kernel = kernels().scan;
  std::atomic<uint32_t> refused{UINT32_MAX};
  work.run([&](size_t i, size_t begin, size_t end) {
    const Tensor& tensor = source.tensor(i);
    const Check level = check ? check_for(tensor) : Check::kNothing;
    std::byte* to = target && target->data[i] != source.data[i] ? target->data[i] + begin : nullptr;
    if (!kernel(tensor.dtype, level, source.data[i] + begin, to, end - begin,
                stream && long_enough_to_stream(tensor.bytes))) {
      uint32_t lowest = refused;
      while (source.indices[i] < lowest &&
             !refused.compare_exchange_weak(lowest, source.indices[i])) {
      }
    }
    return 0.0;
  });
  return refused == UINT32_MAX ? std::nullopt : std::optional<uint32_t>(refused);
}

}  // namespace gradpool
