#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstddef>
#include <cstdio>
#include <tuple>

#include "crc32.h"

namespace ggnb {
namespace {

constexpr uint64_t kAlignment = 16;
constexpr uint64_t kLasting = 1;
constexpr uint64_t kRoomForNotes = 512;  // below the size limit, to say why the file ends

uint64_t end_of(const Header& header) {
  return header.offset + sizeof header + (header.length + kAlignment - 1) / kAlignment * kAlignment;
}

uint32_t checksum(const Header& header) { return crc32(&header, offsetof(Header, header_crc)); }

bool is(const Header& header, const char* kind) { return std::memcmp(header.kind, kind, 4) == 0; }

}  // namespace

// A forked child does not inherit the lock.
File::Turn::Turn(File& file) : file_(file) {
  if (file.turns_ == 0) {
    file.open();
    lock(F_WRLCK);
    try {
      file.catch_up(lseek(file.fd_, 0, SEEK_END));
    } catch (...) {
      lock(F_UNLCK);
      throw;
    }
  }
  ++file.turns_;
}

File::Turn::~Turn() {
  if (--file_.turns_ == 0) lock(F_UNLCK);
}

void File::Turn::lock(short type) {
  struct flock whole = {};
  whole.l_type = type;
  while (fcntl(file_.fd_, F_SETLKW, &whole) < 0 && errno == EINTR) continue;
}

// A program may close descriptors that it does not know, and open another file under the number.
// The path may by now name a later recording. So the file is told by its inode each time.
void File::open() {
  struct stat status;
  auto is_ours = [&](int fd) { return fstat(fd, &status) == 0 && status.st_ino == options_.inode; };
  if (fd_ >= 0 && is_ours(fd_) && status.st_dev == device_) return;
  for (const std::string* path : {&options_.draft, &options_.path}) {
    Descriptor opened(::open(path->c_str(), O_RDWR | O_CLOEXEC));
    if (!is_ours(opened.fd)) continue;
    device_ = status.st_dev;
    fd_ = fcntl(opened.fd, F_DUPFD_CLOEXEC, 3);  // never in the place of a closed stdout
    if (fd_ >= 0) return;
  }
  fail("opening the recording", errno);
}

// Reads what other processes have appended, and drops a record that one of them died writing.
void File::catch_up(uint64_t size) {
  Header header;
  while (end_ < size) {
    if (read_at(fd_, &header, sizeof header, end_) && header.offset == end_ &&
        header.header_crc == checksum(header) && end_of(header) <= size) {
      count(header);
    } else if (!skip_released()) {
      std::ignore = ftruncate(fd_, end_);
      return;
    }
  }
}

// Whether the next record is unreadable because the follower has given its space back. The follower
// says so before it does it.
bool File::skip_released() {
  if (!options_.is_temporary()) return false;
  const std::optional<Pace> pace = read_pace(options_);
  if (!pace) throw std::runtime_error(kFollowerGone);
  if (pace->resume.bytes <= end_) return false;
  end_ = pace->resume.bytes;
  evaluations_.resize(pace->resume.evaluations);  // a link to one that was skipped is 0
  last_note_ = pace->resume_last_note;
  return true;
}

void File::count(const Header& header) {
  if (is(header, "EVAL")) evaluations_.push_back(header.offset);
  if (is(header, "NOTE")) last_note_ = header.offset;
  end_ = end_of(header);
}

uint64_t File::write(const char* kind, std::vector<Span> payload, uint64_t evaluation,
                     uint32_t tensor, uint64_t flags) {
  Header header = {};
  std::memcpy(header.kind, kind, 4);
  header.tensor = tensor;
  header.offset = end_;
  header.evaluation = evaluation;
  header.last_evaluation = evaluations_.empty() ? 0 : evaluations_.back();
  header.last_note = last_note_;
  header.flags = flags;
  for (const Span& part : payload) {
    header.length += part.size;
    header.payload_crc = crc32(part.data, part.size, header.payload_crc);
  }
  header.header_crc = checksum(header);
  if (end_of(header) + (ending_ ? 0 : kRoomForNotes) > options_.max_size) {
    throw std::runtime_error("the size limit was reached");
  }
  static constexpr uint8_t kZeros[kAlignment] = {};
  payload.insert(payload.begin(), {&header, sizeof header});
  payload.push_back({kZeros, -header.length % kAlignment});
  write_at(fd_, payload, end_);
  count(header);
  return header.offset;
}

uint64_t File::append(const char* kind, const std::vector<Span>& payload, uint64_t evaluation,
                      uint32_t tensor) {
  Turn turn(*this);
  return write(kind, payload, evaluation, tensor);
}

void File::append_last_note(Span text) {
  ending_ = true;
  append("NOTE", {text});
}

uint64_t File::append_lasting(Span bytes) {
  Turn turn(*this);
  return write("DATA", {bytes}, 0, 0, kLasting);
}

Extent File::extent() {
  Turn turn(*this);
  return {end_, evaluations_.size()};
}

uint64_t File::begin_evaluation(uint64_t graph, bool warmup, const std::string& details) {
  Turn turn(*this);
  const uint64_t number = evaluations_.size();
  const uint64_t fields[] = {number, number ? evaluations_[number & (number - 1)] : 0, graph,
                             warmup};
  const uint64_t offset = write("EVAL", {{fields, sizeof fields}, details}, 0, 0);
  // Only now is there something to replace an older recording with.
  if (number == 0) std::rename(options_.draft.c_str(), options_.path.c_str());
  return offset;
}

bool File::holds(uint64_t record, uint64_t skip, Span bytes) {
  scratch_.resize(bytes.size);
  return reaches(record) &&
         read_at(fd_, scratch_.data(), bytes.size, record + sizeof(Header) + skip) &&
         std::memcmp(scratch_.data(), bytes.data, bytes.size) == 0;
}

uint64_t File::number_of(uint64_t offset) const {
  return std::find(evaluations_.begin(), evaluations_.end(), offset) - evaluations_.begin();
}

}  // namespace ggnb
