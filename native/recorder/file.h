// Appends records to a .ggtrace file, which other processes may be appending to as well.
// docs/ggtrace.md describes the format.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "follower.h"
#include "io.h"
#include "options.h"

namespace ggnb {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

struct Header {
  char kind[4];
  uint32_t tensor;
  uint64_t offset, length, evaluation, last_evaluation, last_note, flags;
  uint32_t payload_crc, header_crc;
};

// `length` bytes of a buffer from `start` on, which lie `skip` bytes into a DATA record.
struct Piece {
  uint64_t start, length, record, skip;
};

class File {
 public:
  // While one of these lives, this process alone appends. They may nest.
  class Turn {
   public:
    explicit Turn(File& file);
    ~Turn();

   private:
    void lock(short type);

    File& file_;
  };

  explicit File(const Options& options) : options_(options) {}

  // Each of these returns the offset of its record, and throws if it cannot be written.
  uint64_t append(const char* kind, const std::vector<Span>& payload, uint64_t evaluation = 0,
                  uint32_t tensor = 0);
  // There is room for this one below the size limit.
  void append_last_note(Span text);
  // A DATA record that may be referred to from any distance.
  uint64_t append_lasting(Span bytes);
  uint64_t begin_evaluation(uint64_t graph, bool warmup, const std::string& details);

  Extent extent();
  // Whether the evaluation that has begun, or that begins in this turn, may refer to `record`.
  bool reaches(uint64_t record) const { return end_ - record <= options_.reach; }
  // Whether the payload of `record` has these bytes, `skip` bytes in.
  bool holds(uint64_t record, uint64_t skip, Span bytes);
  // The number of the evaluation that begins at `offset`.
  uint64_t number_of(uint64_t offset) const;

 private:
  void open();
  void catch_up(uint64_t size);
  bool skip_released();
  void count(const Header& header);
  uint64_t write(const char* kind, std::vector<Span> payload, uint64_t evaluation, uint32_t tensor,
                 uint64_t flags = 0);

  const Options& options_;
  int fd_ = -1;
  int turns_ = 0;
  bool ending_ = false;
  uint64_t device_ = 0;
  uint64_t end_ = 16;  // of the last whole record that this process knows of
  uint64_t last_note_ = 0;
  std::vector<uint64_t> evaluations_;
  std::vector<uint8_t> scratch_;
};

}  // namespace ggnb
