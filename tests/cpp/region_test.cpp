#include "store/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <stdexcept>

#include "support.h"

namespace gradpool {
namespace {

TEST(Layout, AlignsEveryTensorAndMakesIntegersBuffers) {
  const Layout layout({{DType::kFloat16, 33}, {DType::kFloat32, 0}, {DType::kInt8, 1}});
  EXPECT_EQ(layout[2].offset, 128u);
  EXPECT_EQ(layout[2].wide_offset, 192u);
  EXPECT_EQ(layout.bytes(), 192u);
  EXPECT_EQ(layout.packed_bytes({1, 2}), 64u);
  EXPECT_TRUE(layout[2].buffer);
}

TEST(Layout, RefusesImpossibleTensorsAndIndices) {
  EXPECT_THROW(layout_of({{DType(99), 1}}), std::invalid_argument);
  EXPECT_THROW(layout_of({{DType::kFloat64, SIZE_MAX / 4}}), std::invalid_argument);
  const auto layout = layout_of({{}, {}});
  for (const std::vector<uint32_t>& indices : {std::vector<uint32_t>{2}, {1, 0}, {0, 0}}) {
    EXPECT_THROW(layout->check(indices), std::invalid_argument);
  }
}

TEST(Region, ThrowsWhenTooLarge) { EXPECT_THROW(Region::allocate(SIZE_MAX / 2), std::bad_alloc); }

#if defined(__linux__)

TEST(Region, DiscardsOnlyWholePages) {
  const size_t page = sysconf(_SC_PAGESIZE);
  for (const auto& region : {Region::allocate(3 * page), Region::allocate_shared(3 * page)}) {
    std::memset(region->data(), 1, region->size());
    region->discard(1, 3 * page - 2);
    EXPECT_EQ(region->data()[page - 1], std::byte{1});
    EXPECT_EQ(region->data()[page], std::byte{0});
    EXPECT_EQ(region->data()[2 * page], std::byte{1});
  }
}

TEST(Region, KeepsItsContentsAndItsReadersInHugePages) {
  constexpr size_t kBytes = (size_t{7} << 20) + 5, kStride = 100'003;
  const auto owner = Region::allocate_shared(kBytes);
  const auto reader = Region::attach(owner->fd(), false);
  for (size_t at = 0; at < kBytes / 2; at += kStride) owner->data()[at] = std::byte{1};
  owner->use_huge_pages(0, kBytes);
  owner->data()[kBytes - 1] = owner->data()[kBytes / 2] = std::byte{2};

  for (size_t at = 0; at < kBytes; at += kStride) {
    EXPECT_EQ(reader->data()[at], std::byte{at < kBytes / 2});
  }
  EXPECT_EQ(reader->data()[kBytes / 2], std::byte{2});
  EXPECT_EQ(reader->data()[kBytes - 1], std::byte{2});
}

TEST(Region, IsSharedUntilDivorced) {
  const auto owner = Region::allocate_shared(100);
  const auto reader = Region::attach(owner->fd(), false);
  std::byte* const address = owner->data();
  address[99] = std::byte{1};
  reader->evict();
  EXPECT_EQ(reader->data()[99], std::byte{1});

  owner->divorce();
  EXPECT_EQ(address[99], std::byte{1});
  address[99] = std::byte{2};
  EXPECT_EQ(reader->data()[99], std::byte{1});
  EXPECT_EQ(Region::attach(owner->fd(), false)->data()[99], std::byte{2});
}

TEST(Region, CannotShrinkOrOutliveAnExec) {
  const auto region = Region::allocate_shared(100);
  EXPECT_NE(ftruncate(region->fd(), 1), 0);
  EXPECT_EQ(fcntl(region->fd(), F_GETFD), FD_CLOEXEC);
}

TEST(Region, RefusesMemoryThatCouldShrink) {
  const int fd = memfd_create("unsealed", MFD_ALLOW_SEALING);
  ASSERT_EQ(ftruncate(fd, 100), 0);
  EXPECT_THROW(Region::attach(fd, false), std::invalid_argument);
  close(fd);
}

#endif

}  // namespace
}  // namespace gradpool
