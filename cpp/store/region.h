// A block of zeroed, page-aligned memory that costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <memory>

namespace gradpool {

// Owns its mapping and descriptor. The factories throw std::bad_alloc when memory runs out and
// std::system_error for anything else. Destruction only unmaps, so that it is safe in a forked
// child and invisible to other processes that map the same memory.
class Region {
 public:
  // Memory of this process alone.
  static std::shared_ptr<Region> allocate(size_t bytes);

  // A sealed memfd that other processes can map through fd(). Linux only.
  static std::shared_ptr<Region> allocate_shared(size_t bytes);

  // Maps another process's shared region, without keeping `fd`. Throws std::invalid_argument
  // unless it is sealed against shrinking, which would turn reads into SIGBUS.
  static std::shared_ptr<Region> attach(int fd, bool writable);

  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  int fd() const { return fd_; }  // -1 unless made by allocate_shared
  bool writable() const { return writable_; }

  // How much of it is in memory now.
  size_t resident_bytes() const;

  // For a range that is about to be used whole, and so may as well take its memory now. Shared
  // memory gets huge pages only if asked, and in small ones each row of a table misses the TLB.
  void use_huge_pages(size_t offset, size_t bytes);

  // Gives the whole pages of a range back to the system. Their contents are lost, for every
  // process that maps them.
  void discard(size_t offset, size_t bytes);

  // Drops a shared region's pages from this process's resident set. Their contents stay.
  void evict();

  // Moves a shared region to a new memfd at the same address and with the same contents, so that
  // later writes no longer reach whoever mapped the old one.
  void divorce();

 private:
  Region() = default;
  void map(size_t bytes, int fd, bool writable);

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  int fd_ = -1;
  bool writable_ = true, shared_ = false;
};

}  // namespace gradpool
