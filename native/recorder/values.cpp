#include "values.h"

#include <fcntl.h>

#include <cstdlib>

namespace ggnb {
namespace {

constexpr uint64_t kPage = 4096, kLine = 64;
constexpr uint64_t kLargestWithHoles = 1 << 24;  // a reader maps a whole buffer, but builds these

bool is_zero(const uint8_t* line, uint64_t size) {
  static constexpr uint8_t kZeros[kLine] = {};
  return *line == 0 && std::memcmp(line, kZeros, size) == 0;
}

// The length of `page` without the whole lines of zeros at its end.
uint64_t used_length(Span page) {
  uint64_t length = page.size;
  while (length) {
    const uint64_t line = (length - 1) / kLine * kLine;
    if (!is_zero(page.data + line, length - line)) break;
    length = line;
  }
  return length;
}

void extend(std::vector<Piece>& pieces, const Piece& next) {
  Piece* last = pieces.empty() ? nullptr : &pieces.back();
  if (last && last->record == next.record && last->start + last->length == next.start &&
      last->skip + last->length == next.skip) {
    last->length += next.length;
  } else {
    pieces.push_back(next);
  }
}

}  // namespace

std::vector<Piece> Values::save(const Ranges& ranges, Span bytes) {
  const uint64_t record = bytes.size ? file_.append("DATA", {bytes}) : 0;
  std::vector<Piece> pieces;
  uint64_t skip = 0;
  for (const auto& [start, length] : ranges) {
    pieces.push_back({start, length, record, skip});
    skip += length;
  }
  return pieces;
}

std::vector<Piece> Values::save_whole(Span bytes) {
  Ranges used;
  for (uint64_t start = 0; start < bytes.size && bytes.size <= kLargestWithHoles; start += kLine) {
    const uint64_t size = std::min(kLine, bytes.size - start);
    if (is_zero(bytes.data + start, size)) continue;
    const bool near = !used.empty() && start - used.back().start - used.back().length < 4 * kLine;
    if (!near) used.push_back({start, 0});
    used.back().length = start + size - used.back().start;
  }
  uint64_t size = 0;
  for (const Range& range : used) size += range.length;
  if (bytes.size > kLargestWithHoles || size > bytes.size / 2)
    return save({{0, bytes.size}}, bytes);
  std::vector<uint8_t> packed;
  for (const auto& [start, length] : used) {
    packed.insert(packed.end(), bytes.data + start, bytes.data + start + length);
  }
  return save(used, packed);
}

std::vector<Piece> Values::save_changes(Place place, const Ranges& ranges, Span bytes) {
  auto& by_address = pages_[place.first];
  auto known = [&](uint64_t start) -> Piece& { return by_address[place.second + start]; };
  std::vector<Piece> pages;  // those without a record are new
  std::vector<Span> fresh;
  uint64_t fresh_size = 0;
  const uint8_t* next = bytes.data;
  for (const Range& range : ranges) {
    const uint64_t end = range.start + range.length;
    for (uint64_t start = range.start, size; start < end; start += size, next += size) {
      size = std::min(kPage - start % kPage, end - start);
      const Span used = {next, used_length({next, size})};
      if (used.size == 0) continue;
      const Piece& old = known(start);
      if (old.length == used.size && file_.holds(old.record, old.skip, used)) {
        pages.push_back({start, used.size, old.record, old.skip});
        continue;
      }
      pages.push_back({start, used.size, 0, fresh_size});
      fresh.push_back(used);
      fresh_size += used.size;
    }
  }
  const uint64_t record = fresh_size ? file_.append("DATA", fresh) : 0;
  std::vector<Piece> pieces;
  for (Piece& page : pages) {
    if (!page.record) page.record = record;
    extend(pieces, known(page.start) = page);
  }
  return pieces;
}

void Spill::add(Span bytes, std::function<void(Span)> use) {
  if (file_.fd < 0) {
    std::string path = options_.draft + "XXXXXX";
    file_.fd = mkostemp(path.data(), O_CLOEXEC);
    if (file_.fd < 0) fail("making a temporary file", errno);
    unlink(path.c_str());
  }
  write_at(file_.fd, {bytes}, end_);
  held_.emplace_back(Range{end_, bytes.size}, std::move(use));
  end_ += bytes.size;
}

void Spill::release() {
  std::vector<uint8_t> bytes;
  for (const auto& [range, use] : held_) {
    bytes.resize(range.length);
    if (!read_at(file_.fd, bytes.data(), range.length, range.start)) fail("reading back", errno);
    use(bytes);
  }
  held_.clear();
}

}  // namespace ggnb
