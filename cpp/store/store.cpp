#include "store/store.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace gradpool {

Store::Pin::Pin(Pin&& other) noexcept
    : store_(other.store_), version_(std::exchange(other.version_, nullptr)) {}

Store::Pin::~Pin() {
  // Release, paired with the acquire in reclaim(): this pin's reads precede any rewrite.
  if (version_) version_->pins_dropped.fetch_add(kOnePin, std::memory_order_release);
}

Views Store::Pin::views(const std::vector<uint32_t>& indices) const {
  return store_->views(*version_, indices);
}

void Store::Pin::retire() const {
  for (Plane* plane : version_->planes) {
    if (plane) plane->retired = true;
  }
}

Store::Store(const Views& initial, uint64_t number, bool shared)
    : layout_(initial.layout), shared_(shared) {
  if (initial.size() != layout_->size()) throw std::invalid_argument("a tensor is missing");
  Version* first = spare_version();
  first->number = number;
  first->table.resize(layout_->size());
  place(*first, layout_->all());
  const Views target = views(*first, layout_->all());
  scan(initial, &target, false);
  spare_.pop_back();
  live_.push_back(first);
  current_ = first->slot;
}

Version* Store::at(uint64_t word) const {
  const size_t slot = word % kOnePin;
  return (*pages_[slot / kPageSlots])[slot % kPageSlots].get();
}

Store::Pin Store::pin() const {
  // Acquire, paired with the exchange in commit(): the version's table and tensors are complete.
  return Pin(this, at(current_.fetch_add(kOnePin, std::memory_order_acquire)));
}

Views Store::views(const Version& version, const std::vector<uint32_t>& indices) const {
  Views result{layout_, indices, {}};
  result.data.reserve(indices.size());
  for (uint32_t index : indices) {
    const Plane& plane = *version.planes[version.table[index]];
    result.data.push_back(plane.region->data() + (*layout_)[index].offset);
  }
  return result;
}

uint64_t Store::commit(const std::vector<uint32_t>& touched, const Writer& write,
                       uint64_t advance) {
  std::lock_guard lock(writer_);
  reclaim();
  live_.reserve(live_.size() + 1);
  Version* const previous = live_.back();
  Version* const next = spare_version();
  next->number = previous->number + advance;
  next->table = previous->table;
  next->pins_dropped = 0;
  place(*next, touched);

  write(views(*previous, touched), views(*next, touched));

  spare_.pop_back();
  live_.push_back(next);
  // Release, paired with the acquire in pin().
  previous->pins_taken =
      current_.exchange(next->slot, std::memory_order_release) / kOnePin * kOnePin;
  return next->number;
}

void Store::share() {
  {
    std::lock_guard lock(writer_);
    if (std::exchange(shared_, true)) return;
    for (const auto& plane : planes_) {
      if (plane) plane->retired = true;
    }
  }
  commit(layout_->all(), [](const Views& from, const Views& to) { scan(from, &to, false); }, 0);
  std::lock_guard lock(writer_);
  reclaim();
}

// Returns the last of spare_, making one if there is none.
Version* Store::spare_version() {
  if (spare_.empty()) {
    if (slots_ == kOnePin) throw std::bad_alloc();
    std::unique_ptr<Page>& page = pages_[slots_ / kPageSlots];
    if (!page) page = std::make_unique<Page>();
    spare_.reserve(slots_ + 1);  // so that reclaim() never allocates
    auto& version = (*page)[slots_ % kPageSlots] = std::make_unique<Version>();
    version->slot = slots_++;
    spare_.push_back(version.get());
  }
  return spare_.back();
}

uint32_t Store::add_plane() {
  const size_t index = std::find(planes_.begin(), planes_.end(), nullptr) - planes_.begin();
  auto plane = std::make_unique<Plane>();
  if (shared_ && index < kMostSharedPlanes) {
    try {
      plane->region = Region::allocate_shared(layout_->bytes());
    } catch (const std::system_error&) {
      plane->retired = true;  // out of descriptors: private memory serves this one commit
    }
  }
  if (!plane->region) plane->region = Region::allocate(layout_->bytes());
  plane->id = next_plane_id_++;
  plane->resident.resize(layout_->size());
  if (index == planes_.size()) planes_.emplace_back();
  planes_[index] = std::move(plane);
  return static_cast<uint32_t>(index);
}

// Gives each touched tensor the first plane in which no live version holds it. Full updates so
// land in one plane, and there are never many more planes than live versions.
void Store::place(Version& next, const std::vector<uint32_t>& touched) {
  std::vector<size_t> held_for(planes_.size(), SIZE_MAX);
  std::optional<uint32_t> added;
  for (uint32_t index : touched) {
    for (const Version* version : live_) held_for[version->table[index]] = index;
    uint32_t chosen = 0;
    while (chosen < held_for.size() &&
           (held_for[chosen] == index || !planes_[chosen] || planes_[chosen]->retired)) {
      ++chosen;
    }
    if (chosen == held_for.size()) chosen = added ? *added : added.emplace(add_plane());
    next.table[index] = chosen;
    Plane& plane = *planes_[chosen];
    if (!plane.resident[index]) resident_bytes_ += (*layout_)[index].bytes;
    plane.resident[index] = true;
  }

  next.planes.assign(planes_.size(), nullptr);
  for (uint32_t plane : next.table) next.planes[plane] = planes_[plane].get();
  const auto now = std::chrono::steady_clock::now();
  for (uint32_t index : touched) planes_[next.table[index]]->written = now;
}

void Store::reclaim() {
  const Version* const current = live_.back();
  std::erase_if(live_, [&](Version* version) {
    // Acquire, paired with the release in ~Pin().
    const bool unused = version != current && version->pins_dropped.load(
                                                  std::memory_order_acquire) == version->pins_taken;
    if (unused) spare_.push_back(version);
    return unused;
  });
  for (size_t index = 0; index < planes_.size(); ++index) {
    if (!planes_[index] || !planes_[index]->retired) continue;
    const auto uses = [&](const Version* version) {
      return index < version->planes.size() && version->planes[index];
    };
    if (std::none_of(live_.begin(), live_.end(), uses)) drop_plane(index);
  }
}

void Store::drop_plane(size_t index) {
  for (uint32_t tensor : layout_->all()) {
    if (planes_[index]->resident[tensor]) resident_bytes_ -= (*layout_)[tensor].bytes;
  }
  planes_[index].reset();
  ++planes_dropped_;
}

std::vector<bool> Store::held_in(size_t plane) const {
  std::vector<bool> held(layout_->size());
  for (const Version* version : live_) {
    if (plane >= version->planes.size() || !version->planes[plane]) continue;
    for (uint32_t tensor : layout_->all()) {
      if (version->table[tensor] == plane) held[tensor] = true;
    }
  }
  return held;
}

void Store::trim(std::chrono::steady_clock::duration idle) {
  std::lock_guard lock(writer_);
  reclaim();
  if (planes_.size() <= 2) return;  // the current version and its spare
  const auto cutoff = std::chrono::steady_clock::now() - idle;
  std::vector<bool> has_spare(layout_->size());
  for (size_t index = 0; index < planes_.size(); ++index) {
    Plane* const plane = planes_[index].get();
    if (!plane || plane->retired) continue;
    const std::vector<bool> held = held_in(index);
    size_t unused_from = 0;  // the start of the run of tensors that are not resident
    bool freed = false, empty = true;
    for (uint32_t i : layout_->all()) {
      const Tensor& tensor = (*layout_)[i];
      if (plane->resident[i] && !held[i]) {
        if (has_spare[i] && plane->written <= cutoff) {
          plane->resident[i] = false;
          resident_bytes_ -= tensor.bytes;
          freed = true;
        }
        has_spare[i] = true;
      }
      if (!plane->resident[i]) continue;
      if (std::exchange(freed, false))
        plane->region->discard(unused_from, tensor.offset - unused_from);
      unused_from = tensor.offset + padded(tensor.bytes);
      empty = false;
    }
    if (freed) plane->region->discard(unused_from, layout_->bytes() - unused_from);
    if (empty) drop_plane(index);
  }
  while (!planes_.empty() && !planes_.back()) planes_.pop_back();
}

}  // namespace gradpool
