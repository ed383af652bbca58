// File descriptors, and whole reads and writes that throw when they fail.
#pragma once

#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace ggnb {

struct Span {
  const uint8_t* data;
  size_t size;

  Span(const void* start, size_t size) : data(static_cast<const uint8_t*>(start)), size(size) {}
  Span(const std::string& text) : Span(text.data(), text.size()) {}
  template <class T>
  Span(const std::vector<T>& items) : Span(items.data(), items.size() * sizeof(T)) {}
};

struct Descriptor {
  int fd;

  explicit Descriptor(int fd = -1) : fd(fd) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (fd >= 0) close(fd);
  }
};

[[noreturn]] inline void fail(const char* action, int code) {
  throw std::runtime_error(std::string(action) + " failed (" + std::strerror(code) + ")");
}

// Whether all `size` bytes could be read.
inline bool read_at(int fd, void* into, size_t size, uint64_t offset) {
  for (size_t done = 0; done < size;) {
    ssize_t got = pread(fd, static_cast<uint8_t*>(into) + done, size - done, offset + done);
    if (got == 0 || (got < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(got, 0);
  }
  return true;
}

inline void write_at(int fd, const std::vector<Span>& parts, uint64_t offset) {
  std::vector<iovec> rest;
  uint64_t end = offset;
  for (const Span& part : parts) {
    if (part.size) rest.push_back({const_cast<uint8_t*>(part.data), part.size});
    end += part.size;
  }
  // Writing past `ulimit -f` would kill the program with SIGXFSZ.
  rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && end > limit.rlim_cur) fail("writing", EFBIG);
  for (size_t next = 0; next < rest.size();) {
    ssize_t done = pwritev(fd, &rest[next], std::min<size_t>(rest.size() - next, IOV_MAX), offset);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) fail("writing", done ? errno : ENOSPC);
    for (offset += done; done;) {
      size_t taken = std::min<size_t>(done, rest[next].iov_len);
      rest[next] = {static_cast<uint8_t*>(rest[next].iov_base) + taken, rest[next].iov_len - taken};
      next += rest[next].iov_len == 0;
      done -= taken;
    }
  }
}

}  // namespace ggnb
