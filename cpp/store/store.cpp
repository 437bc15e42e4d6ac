#include "store/store.h"

#include <algorithm>
#include <bit>
#include <new>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace gradpool {

Store::Pin::Pin(Pin&& other) noexcept
    : store_(other.store_), version_(std::exchange(other.version_, nullptr)) {}

Store::Pin::~Pin() {
  if (version_) store_->settle(*version_, kOnePin);
}

Views Store::Pin::views(const std::vector<uint32_t>& indices) const {
  return store_->views(*version_, indices);
}

void Store::Pin::retire() const {
  for (Plane* plane : version_->planes) plane->retired = true;
}

Store::Store(const Views& initial, uint64_t number, bool shared)
    : layout_(initial.layout), shared_(shared) {
  if (initial.size() != layout_->size()) throw std::invalid_argument("a tensor is missing");
  Version* first = spare_version();
  first->number = number;
  place(*first, nullptr, layout_->all());
  const Views target = views(*first, layout_->all());
  scan(initial, &target, false);
  spare_.pop_back();
  hold(*first);
  latest_ = first;
  current_ = first->slot;
}

// The version that a value of current_ names.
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

// Adds to a version's balance. Each dropped pin adds kOnePin, and the commit that replaces the
// version adds kReplaced less the pins taken. So exactly one call leaves kReplaced, when the last
// use has ended, and that call hands the version to reclaim().
void Store::settle(Version& version, uint64_t amount) const {
  // Acquire and release, paired with the other calls: every pin's reads precede the last call.
  if (version.balance.fetch_add(amount, std::memory_order_acq_rel) + amount != kReplaced) return;
  version.next_unused = unused_.load();
  while (!unused_.compare_exchange_weak(version.next_unused, &version)) {
  }
}

uint64_t Store::commit(const std::vector<uint32_t>& touched, const Writer& write, uint64_t advance,
                       const Patches& patches) {
  std::lock_guard lock(writer_);
  reclaim();
  Version* const previous = latest_;
  Version* const next = spare_version();
  next->number = previous->number + advance;
  next->balance = 0;
  place(*next, previous, touched);

  hold(*next);
  try {
    if (!patches.empty() || !logs_.empty()) catch_up(*previous, *next, touched, patches);
    write(views(*previous, touched), views(*next, touched));
  } catch (...) {
    release(*next);
    throw;
  }

  spare_.pop_back();
  latest_ = next;
  // Release, paired with the acquire in pin().
  const uint64_t word = current_.exchange(next->slot, std::memory_order_release);
  settle(*previous, kReplaced - word / kOnePin * kOnePin);
  return next->number;
}

// Gives each tensor that is to be patched its current values in the plane where `next` has it.
void Store::catch_up(const Version& previous, const Version& next,
                     const std::vector<uint32_t>& touched, const Patches& patches) {
  std::erase_if(logs_, [&](const auto& log) {
    return !patches.contains(log.first) && std::ranges::binary_search(touched, log.first);
  });
  for (const auto& [tensor, patch] : patches) {
    const Views from = views(previous, {tensor}), to = views(next, {tensor});
    const PatchLog::Copy current{previous.planes[previous.table[tensor]]->id, from.data[0]};
    const PatchLog::Copy spare{next.planes[next.table[tensor]]->id, to.data[0]};
    if (!logs_[tensor].prepare((*layout_)[tensor], current, spare, patch)) scan(from, &to, false);
  }
}

void Store::share() {
  {
    std::lock_guard lock(writer_);
    if (std::exchange(shared_, true)) return;
    for (const auto& plane : planes_) {
      if (!plane) continue;
      plane->retired = true;
      if (plane->versions == 0) drop_plane(*plane);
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

// Fills in where `next` has each tensor: an untouched one where `previous` has it, and a touched
// one in the first plane that is open for it. Full updates so land in one plane, and there are
// never many more planes than live versions.
void Store::place(Version& next, const Version* previous, const std::vector<uint32_t>& touched) {
  next.table.resize(layout_->size());
  next.planes.clear();
  const auto now = std::chrono::steady_clock::now();
  auto next_touched = touched.begin();
  Plane* added = nullptr;
  for (uint32_t tensor : layout_->all()) {
    Plane* plane;
    if (next_touched != touched.end() && *next_touched == tensor) {
      ++next_touched;
      plane = first_open_plane(tensor);
      if (!plane) plane = added ? added : (added = add_plane());
      if (!plane->resident[tensor]) {
        resident_bytes_ += (*layout_)[tensor].bytes;
        plane->resident[tensor] = true;
        plane->region->use_huge_pages((*layout_)[tensor].offset, (*layout_)[tensor].bytes);
      }
      plane->written = now;
    } else {
      plane = previous->planes[previous->table[tensor]];
    }
    if (plane->position >= next.planes.size() || next.planes[plane->position] != plane) {
      plane->position = static_cast<uint32_t>(next.planes.size());
      next.planes.push_back(plane);
    }
    next.table[tensor] = plane->position;
  }
}

// Null if every plane is retired or holds this tensor for a live version.
Plane* Store::first_open_plane(uint32_t tensor) {
  for (size_t word = 0; word < open_.size(); ++word) {
    while (const uint64_t bits = open_[word][tensor]) {
      Plane* const plane = planes_[64 * word + std::countr_zero(bits)].get();
      if (!plane->retired) return plane;
      set_open(*plane, tensor, false);  // a reader retired it, and readers cannot touch open_
    }
  }
  return nullptr;
}

Plane* Store::add_plane() {
  first_gap_ = std::find(planes_.begin() + first_gap_, planes_.end(), nullptr) - planes_.begin();
  const size_t index = first_gap_;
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
  plane->index = static_cast<uint32_t>(index);
  plane->holders.resize(layout_->size());
  plane->resident.resize(layout_->size());
  if (index / 64 == open_.size()) open_.emplace_back(layout_->size());
  if (index == planes_.size()) planes_.emplace_back();
  for (uint32_t tensor : layout_->all()) set_open(*plane, tensor, true);
  return (planes_[index] = std::move(plane)).get();
}

void Store::set_open(const Plane& plane, uint32_t tensor, bool open) {
  const uint64_t bit = uint64_t{1} << plane.index % 64;
  uint64_t& word = open_[plane.index / 64][tensor];
  word = open ? word | bit : word & ~bit;
}

// Counts a version as live, so that no commit writes where it has its tensors.
void Store::hold(const Version& version) {
  for (uint32_t tensor : layout_->all()) {
    Plane& plane = *version.planes[version.table[tensor]];
    if (plane.holders[tensor]++ == 0) set_open(plane, tensor, false);
  }
  for (Plane* plane : version.planes) ++plane->versions;
}

// Undoes hold(), and drops the retired planes that only this version used.
void Store::release(const Version& version) {
  for (uint32_t tensor : layout_->all()) {
    Plane& plane = *version.planes[version.table[tensor]];
    if (--plane.holders[tensor] == 0) set_open(plane, tensor, true);
  }
  for (Plane* plane : version.planes) {
    if (--plane->versions == 0 && plane->retired) drop_plane(*plane);
  }
}

// Frees for reuse the versions that settle() has found unused.
void Store::reclaim() {
  for (Version* version = unused_.exchange(nullptr); version; version = version->next_unused) {
    release(*version);
    spare_.push_back(version);
  }
}

// Destroys a plane that no live version uses.
void Store::drop_plane(const Plane& plane) {
  for (uint32_t tensor : layout_->all()) {
    if (plane.resident[tensor]) resident_bytes_ -= (*layout_)[tensor].bytes;
    set_open(plane, tensor, false);
  }
  for (auto& [tensor, log] : logs_) log.forget(plane.id);
  first_gap_ = std::min<size_t>(first_gap_, plane.index);
  planes_[plane.index].reset();
  ++planes_dropped_;
}

void Store::trim(std::chrono::steady_clock::duration idle) {
  std::lock_guard lock(writer_);
  reclaim();
  // A spare version's table is as long as the model, and commits need only the last few spares.
  for (size_t i = 0; i + 2 < spare_.size(); ++i) spare_[i]->table = std::vector<uint32_t>();
  if (planes_.size() <= 2) return;  // the current version and its spare
  const auto cutoff = std::chrono::steady_clock::now() - idle;
  std::vector<bool> has_spare(layout_->size());
  for (const auto& plane : planes_) {
    if (!plane) continue;
    if (plane->retired) {
      if (plane->versions == 0) drop_plane(*plane);  // added by a commit that then failed
      continue;
    }
    size_t unused_from = 0;  // the start of the run of tensors that are not resident
    bool freed = false, empty = true;
    for (uint32_t i : layout_->all()) {
      const Tensor& tensor = (*layout_)[i];
      if (plane->resident[i] && plane->holders[i] == 0) {
        if (has_spare[i] && plane->written <= cutoff) {
          plane->resident[i] = false;
          if (const auto log = logs_.find(i); log != logs_.end()) log->second.forget(plane->id);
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
    if (empty) drop_plane(*plane);
  }
  while (!planes_.empty() && !planes_.back()) planes_.pop_back();
  open_.resize((planes_.size() + 63) / 64);
}

}  // namespace gradpool
