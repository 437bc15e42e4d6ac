// The versioned store: immutable versions of a model, read without a lock.
//
// Every tensor has the same offset in each of several lazily touched planes, and a version is a
// table of which plane holds each tensor. A commit writes the tensors it touches to planes where no
// live version holds them, then publishes its table with one atomic exchange.
//
// A reader pins a version to keep it live. Pinning is one atomic addition: the word that names the
// current version also counts the pins taken on it, so a reader cannot learn of a version without
// having been counted. The exchange that replaces a version returns its final count. Whoever drops
// the last of those pins puts the version on a lock-free list, from which the next commit reclaims
// it. So a commit never visits the versions that readers still hold.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "store/layout.h"
#include "store/patch_log.h"
#include "store/region.h"
#include "store/views.h"

namespace gradpool {

// A block of memory with room for one copy of every tensor.
struct Plane {
  uint64_t id;  // never reused within a store
  std::shared_ptr<Region> region;
  std::atomic<bool> retired{false};  // takes no more writes, and is dropped once unused

  // Only writers use the rest.
  uint32_t index = 0;             // in Store::planes_
  uint32_t position = 0;          // in Version::planes, while a version is being built
  size_t versions = 0;            // how many live versions have a tensor here
  std::vector<uint32_t> holders;  // by tensor: how many live versions have it here
  std::vector<bool> resident;     // by tensor: has been written and not given back
  std::chrono::steady_clock::time_point written;
};

// Where each tensor of one version lies. Its first three fields do not change while it is live.
struct Version {
  uint64_t number = 0;
  std::vector<uint32_t> table;  // by tensor: an index into `planes`
  std::vector<Plane*> planes;   // those that hold its tensors

  uint32_t slot = 0;               // its place in the store, by which Store::current_ names it
  Version* next_unused = nullptr;  // its link in Store::unused_
  alignas(64) std::atomic<uint64_t> balance{0};  // see Store::settle
};

// A model's versions. Thread-safe: writers (commit, share, trim) take turns on a mutex that no
// reader touches.
class Store {
 public:
  // Keeps one version alive and unchanged. Must not outlive its store.
  class Pin {
   public:
    Pin(Pin&& other) noexcept;
    Pin& operator=(Pin&&) = delete;
    ~Pin();

    const Version& version() const { return *version_; }
    Views views(const std::vector<uint32_t>& indices) const;

    // Ensures that this version's memory is never written again, even after the pin is dropped:
    // for a reader in another process that can no longer say when it is done.
    void retire() const;

   private:
    friend class Store;
    Pin(const Store* store, Version* version) : store_(store), version_(version) {}
    const Store* store_;
    Version* version_;
  };

  // Computes a commit. It is given the touched tensors' current values, and must write every byte
  // of their next ones.
  using Writer = std::function<void(const Views& current, const Views& next)>;

  // Copies `initial`, which holds every tensor, as version `number`. With `shared`, planes are
  // memory that other processes can map, as far as descriptors allow.
  Store(const Views& initial, uint64_t number, bool shared);

  const std::shared_ptr<const Layout>& layout() const { return layout_; }

  Pin pin() const;

  // Publishes a version `advance` after the current one, and returns its number. If anything
  // throws, nothing is published; nothing throws once `write` has returned.
  // Of a touched tensor that is in `patches`, `write` changes only those elements.
  uint64_t commit(const std::vector<uint32_t>& touched, const Writer& write, uint64_t advance = 1,
                  const Patches& patches = {});

  // Moves the model into shared planes, under the same version number.
  void share();

  // Gives back memory that no version holds and that has not been written for `idle`, except one
  // spare copy of each tensor, which the next commit would only fault in again.
  void trim(std::chrono::steady_clock::duration idle);

  size_t resident_bytes() const { return resident_bytes_; }
  uint64_t planes_dropped() const { return planes_dropped_; }

 private:
  static constexpr int kSlotBits = 20;  // the rest of the word counts pins, and may wrap
  static constexpr uint64_t kOnePin = uint64_t{1} << kSlotBits;
  static constexpr size_t kPageSlots = 1024;
  static constexpr size_t kMostSharedPlanes = 64;  // each costs a descriptor
  static constexpr uint64_t kReplaced = 1;         // in Version::balance, below the count of pins
  using Page = std::array<std::unique_ptr<Version>, kPageSlots>;

  Version* at(uint64_t word) const;
  Views views(const Version& version, const std::vector<uint32_t>& indices) const;
  void settle(Version& version, uint64_t amount) const;
  Version* spare_version();
  void place(Version& next, const Version* previous, const std::vector<uint32_t>& touched);
  Plane* first_open_plane(uint32_t tensor);
  Plane* add_plane();
  void set_open(const Plane& plane, uint32_t tensor, bool open);
  void catch_up(const Version& previous, const Version& next, const std::vector<uint32_t>& touched,
                const Patches& patches);
  void hold(const Version& version);
  void release(const Version& version);
  void reclaim();
  void drop_plane(const Plane& plane);

  const std::shared_ptr<const Layout> layout_;
  alignas(64) mutable std::atomic<uint64_t> current_{0};       // pins taken << kSlotBits | slot
  alignas(64) mutable std::atomic<Version*> unused_{nullptr};  // replaced, and no longer pinned
  alignas(64) std::array<std::unique_ptr<Page>, kOnePin / kPageSlots> pages_;  // versions by slot
  std::atomic<size_t> resident_bytes_{0};
  std::atomic<uint64_t> planes_dropped_{0};

  std::mutex writer_;  // guards everything below
  bool shared_;
  std::vector<std::unique_ptr<Plane>> planes_;  // null where one was dropped
  size_t first_gap_ = 0;                        // planes_ has no null before this
  // Bit b of open_[w][tensor] says that plane 64 * w + b exists and no live version has the tensor
  // there.
  std::vector<std::vector<uint64_t>> open_;
  Version* latest_ = nullptr;          // the current version
  std::vector<Version*> spare_;        // reclaimed, for reuse
  std::map<uint32_t, PatchLog> logs_;  // of the tensors whose last commit was a patch
  uint32_t slots_ = 0;
  uint64_t next_plane_id_ = 0;
};

}  // namespace gradpool
