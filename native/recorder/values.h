// Puts tensors' bytes into DATA records.
#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "file.h"
#include "memory.h"

namespace ggnb {

class Values {
 public:
  explicit Values(File& file) : file_(file) {}

  // `bytes` are those of `ranges`, end to end.
  std::vector<Piece> save(const Ranges& ranges, Span bytes);
  // For a whole new buffer. Attention scores are mostly zero, and then the zeros are left out.
  std::vector<Piece> save_whole(Span bytes);
  // For leaves, which mostly are as the last evaluation left them. Zeros are left out, and so are
  // the pages that were saved from the same `place` before and have not changed.
  std::vector<Piece> save_changes(Place place, const Ranges& ranges, Span bytes);

 private:
  File& file_;
  std::unordered_map<const Buffer*, std::unordered_map<const uint8_t*, Piece>> pages_;
};

// Holds bytes in a nameless file beside the recording, until it is known whether they are wanted.
class Spill {
 public:
  explicit Spill(const Options& options) : options_(options) {}

  void add(Span bytes, std::function<void(Span)> use);
  // Calls each `use` with its bytes, in order.
  void release();

 private:
  const Options& options_;
  Descriptor file_;
  uint64_t end_ = 0;
  std::vector<std::pair<Range, std::function<void(Span)>>> held_;
};

}  // namespace ggnb
