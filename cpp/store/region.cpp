#include "store/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <new>
#include <stdexcept>
#include <system_error>
#include <utility>
#include <vector>

namespace gradpool {
namespace {

[[noreturn]] void fail(const char* call) {
  if (errno == ENOMEM) throw std::bad_alloc();
  throw std::system_error(errno, std::generic_category(), call);
}

constexpr size_t kHugePage = size_t{2} << 20, kLarge = 2 * kHugePage;

size_t mappable(size_t bytes) { return std::max<size_t>(bytes, 1); }

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// Addresses that begin at a huge page, without which shared memory cannot have any.
void* reserve_aligned(size_t bytes) {
  bytes = round_up(bytes, page_bytes());
  void* const room =
      mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) fail("mmap");
  const size_t gap = -reinterpret_cast<uintptr_t>(room) % kHugePage;
  std::byte* const start = static_cast<std::byte*>(room) + gap;
  if (gap) munmap(room, gap);
  munmap(start + bytes, kHugePage - gap);
  return start;
}

}  // namespace

void Region::map(size_t bytes, int fd, bool writable) {
  shared_ = fd >= 0;
  size_ = bytes;
  int flags = shared_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  if (shared_ && bytes >= kLarge) {
    data_ = static_cast<std::byte*>(reserve_aligned(bytes));
    flags |= MAP_FIXED;
  }
  void* address =
      mmap(data_, mappable(bytes), PROT_READ | (writable ? PROT_WRITE : 0), flags, fd, 0);
  if (address == MAP_FAILED) fail("mmap");
  data_ = static_cast<std::byte*>(address);
  writable_ = writable;
#if defined(MADV_HUGEPAGE)
  if (bytes >= kLarge) madvise(address, bytes, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<Region> Region::allocate(size_t bytes) {
  std::shared_ptr<Region> region(new Region);
  region->map(bytes, -1, true);
  return region;
}

#if defined(__linux__)

std::shared_ptr<Region> Region::allocate_shared(size_t bytes) {
  std::shared_ptr<Region> region(new Region);
  region->fd_ = memfd_create("gradpool", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (region->fd_ < 0) fail("memfd_create");
  if (ftruncate(region->fd_, static_cast<off_t>(mappable(bytes))) != 0) fail("ftruncate");
  if (fcntl(region->fd_, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail("fcntl");
  }
  region->map(bytes, region->fd_, true);
  return region;
}

std::shared_ptr<Region> Region::attach(int fd, bool writable) {
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK)) {
    throw std::invalid_argument("shared memory is not sealed against shrinking");
  }
  struct stat status;
  if (fstat(fd, &status) != 0) fail("fstat");
  std::shared_ptr<Region> region(new Region);
  region->map(static_cast<size_t>(status.st_size), fd, writable);
  return region;
}

void Region::use_huge_pages(size_t offset, size_t bytes) {
  // MADV_POPULATE_WRITE and MADV_COLLAPSE, which older headers lack. Before Linux 6.1 this fails.
  constexpr int kPopulate = 23, kCollapse = 25;
  const size_t begin = round_up(offset, kHugePage), end = (offset + bytes) / kHugePage * kHugePage;
  if (!shared_ || begin >= end) return;
  // The kernel makes a huge page only where there is a small one already.
  for (size_t at = begin; at < end; at += kHugePage) {
    madvise(data_ + at, page_bytes(), kPopulate);
  }
  madvise(data_ + begin, end - begin, kCollapse);
}

void Region::divorce() {
  if (fd_ < 0) return;
  const auto fresh = allocate_shared(size_);
  std::memcpy(fresh->data_, data_, size_);
  if (mmap(data_, mappable(size_), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fresh->fd_, 0) ==
      MAP_FAILED) {
    fail("mmap");
  }
  std::swap(fd_, fresh->fd_);
}

#else

std::shared_ptr<Region> Region::allocate_shared(size_t) {
  throw std::system_error(ENOSYS, std::generic_category(), "shared memory needs Linux");
}

std::shared_ptr<Region> Region::attach(int, bool) { return allocate_shared(0); }

void Region::use_huge_pages(size_t, size_t) {}

void Region::divorce() {}

#endif

Region::~Region() {
  if (data_) munmap(data_, mappable(size_));
  if (fd_ >= 0) close(fd_);
}

size_t Region::resident_bytes() const {
  const size_t page = page_bytes();
#if defined(__linux__)
  std::vector<unsigned char> pages((size_ + page - 1) / page);
#else
  std::vector<char> pages((size_ + page - 1) / page);
#endif
  if (size_ && mincore(data_, size_, pages.data()) != 0) fail("mincore");
  return page * std::count_if(pages.begin(), pages.end(), [](auto flags) { return flags & 1; });
}

void Region::discard(size_t offset, size_t bytes) {
  const size_t page = page_bytes(), begin = round_up(offset, page);
  const size_t end = std::min(offset + bytes, size_) / page * page;
  if (begin >= end) return;
  int advice = MADV_DONTNEED;
#if defined(__linux__)
  if (shared_) advice = MADV_REMOVE;
#endif
  madvise(data_ + begin, end - begin, advice);
}

void Region::evict() {
  if (shared_) madvise(data_, size_, MADV_DONTNEED);
}

}  // namespace gradpool
