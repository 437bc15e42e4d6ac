// Small messages on non-blocking sockets. Python's own calls give up the GIL each time, and among
// many connections' threads every such handover costs more than the call itself.
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "bindings/bindings.h"
#include "kernels/spinner.h"

namespace gradpool::python {
namespace {

constexpr size_t kMostFds = 128;

#if defined(__linux__)
constexpr int kReceiveFlags = MSG_DONTWAIT | MSG_CMSG_CLOEXEC;
#else
constexpr int kReceiveFlags = MSG_DONTWAIT;
#endif

// Sends nothing in place of failing. The caller's next, ordinary send will find out why.
size_t send_now(int fd, const py::bytes& data) {
  const std::string_view bytes = data;
  return std::max<ssize_t>(send(fd, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL), 0);
}

// Nothing if it would block, for an exception costs more than the call. Appends the descriptors
// that come along to `fds`. Without a list, the kernel discards them.
std::optional<size_t> receive_now(int fd, const py::buffer& target, std::optional<py::list> fds) {
  const py::memoryview view(target);
  const Py_buffer* memory = PyMemoryView_GET_BUFFER(view.ptr());
  if (memory->readonly || !PyBuffer_IsContiguous(memory, 'C')) throw py::type_error("not writable");
  iovec space{memory->buf, static_cast<size_t>(memory->len)};
  alignas(cmsghdr) char control[CMSG_SPACE(kMostFds * sizeof(int))];
  msghdr message{};
  message.msg_iov = &space;
  message.msg_iovlen = 1;
  if (fds) {
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
  }
  ssize_t count = 0;
  run_pass(space.iov_len, [&] {
    count = recvmsg(fd, &message, kReceiveFlags);
    if (count < 0 && errno != EAGAIN) throw std::system_error(errno, std::generic_category());
  });
  if (count < 0) return std::nullopt;
  for (cmsghdr* part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= part->cmsg_len; at += sizeof(int)) {
      int received;
      std::memcpy(&received, CMSG_DATA(part) + at, sizeof(int));
      fds->append(received);
    }
  }
  return count;
}

bool readable(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

// receive_now, once there is something to read. Nothing if that takes longer than a spin.
std::optional<size_t> receive_soon(Spinner& spinner, int fd, const py::buffer& target,
                                   std::optional<py::list> fds) {
  bool ready = readable(fd);
  if (!ready) without_gil([&] { ready = spinner.until([&] { return readable(fd); }); });
  if (!ready) return std::nullopt;
  return receive_now(fd, target, std::move(fds));
}

}  // namespace

void bind_sockets(py::module_& module) {
  module.def("send_now", send_now);
  module.def("receive_now", receive_now);
  module.def("readable", readable);
  py::class_<Spinner>(module, "Spinner").def(py::init()).def("receive", receive_soon);
}

}  // namespace gradpool::python
