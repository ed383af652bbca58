// Copies: of a whole tensor, and of rows by index.
#include "kernels/copy.h"

#include "kernels/spans.h"

namespace ggnb {
namespace {

// Calls `piece(part, done)` for the parts of `t`'s rows that hold `count` elements from `first` on.
template <class Piece>
void for_pieces(const Tensor& t, int64_t first, int64_t count, const Piece& piece) {
  for (int64_t done = 0; done < count;) {
    const int64_t i0 = (first + done) % t.ne[0];
    const RowSpan part{t.row((first + done) / t.ne[0]), i0, std::min(count - done, t.ne[0] - i0)};
    piece(part, done);
    done += part.count;
  }
}

void copy_blocks(const uint8_t* from, int64_t from_step, uint8_t* to, int64_t to_step,
                 int64_t blocks, int size) {
  const auto each = [&](auto bytes) {
    for (int64_t i = 0; i < blocks; ++i) std::memcpy(to + i * to_step, from + i * from_step, bytes);
  };
  if (from_step == size && to_step == size) {
    std::memcpy(to, from, blocks * size);
  } else if (size == 4) {
    each(std::integral_constant<size_t, 4>());
  } else if (size == 2) {
    each(std::integral_constant<size_t, 2>());
  } else {
    each(size);
  }
}

// Whether f32 holds every value of the type.
bool fits_f32(Type type) { return !is_integer(type) && type != Type::f64; }

// Fills one span of `to` with the elements of `from`, counted across its rows, from `first` on.
void copy_span(const Tensor& from, int64_t first, const Tensor& to, const RowSpan& span) {
  const auto address = [](const Tensor& t, Row r, int64_t i0) {
    return t.at(i0, r.i1, r.i2, r.i3);
  };
  const TypeInfo& source = info(from.type);
  if (from.type == to.type) {
    return for_pieces(from, first, span.count, [&](const RowSpan& part, int64_t done) {
      copy_blocks(address(from, part.row, part.first), from.nb[0],
                  address(to, span.row, span.first + done), to.nb[0], part.count / source.block,
                  source.size);
    });
  }
  if (is_quantised(to.type) || (fits_f32(from.type) && fits_f32(to.type))) {
    // Whole blocks are decoded, and those at the ends may be wanted only in part.
    const int64_t skipped = first % source.block;
    float values[RowSpan::kMost + 2 * kLargestBlock];
    for_pieces(from, first - skipped, round_up(skipped + span.count, source.block),
               [&](const RowSpan& part, int64_t done) {
                 from.read_into(part.row, part.first, part.count, values + done);
               });
    return to.write(span.row, span.first, span.count, values + skipped);
  }
  for_pieces(from, first, span.count, [&](const RowSpan& part, int64_t done) {
    for (int64_t i = 0; i < part.count; ++i) {
      const int64_t i0 = span.first + done + i;
      if (is_integer(from.type) && is_integer(to.type)) {
        const int64_t whole = from.integer(part.first + i, part.row.i1, part.row.i2, part.row.i3);
        std::memcpy(address(to, span.row, i0), &whole, info(to.type).size);
      } else {
        to.set(from.get(part.first + i, part.row), i0, span.row);
      }
    }
  });
}

// How many elements come before this row.
int64_t start_of(const Tensor& t, Row r) {
  t.at(r);
  return ((r.i3 * t.ne[2] + r.i2) * t.ne[1] + r.i1) * t.ne[0];
}

void duplicate(const Node& node) { copy(node, node.src(0), node.dst); }

void get_rows(const Node& node) {
  const Tensor& a = node.src(0);
  require(a.ne[0] == node.dst.ne[0], "the operands' rows differ in length");
  for_spans(node, node.dst, 1, [&](const RowSpan& span) {
    const auto [i1, i2, i3] = span.row;
    const Row chosen{node.index(1, a.ne[1], i1, i2, i3), i2, i3};
    copy_span(a, start_of(a, chosen) + span.first, node.dst, span);
  });
}

// A task writes the same span of every new row of a matrix, so the last of equal indices wins.
void set_rows(const Node& node) {
  const Tensor &rows = node.src(0), &indices = node.src(1), &dst = node.dst;
  require(rows.ne[0] == dst.ne[0], "the operands' rows differ in length");
  if (rows.size() == 0) return;
  Tensor matrices = dst;
  matrices.ne[1] = 1;
  for_spans(node, matrices, rows.ne[1], [&](RowSpan span) {
    const auto [_, i2, i3] = span.row;
    const Row list = indices.repeated({i2, i3});
    for (int64_t i1 = 0; i1 < rows.ne[1]; ++i1) {
      span.row.i1 = node.index(1, dst.ne[1], i1, list.i1, list.i2);
      copy_span(rows, start_of(rows, {i1, i2, i3}) + span.first, dst, span);
    }
  });
}

const Kernel kCont("CONT", duplicate);
const Kernel kCpy("CPY", duplicate, 1);
const Kernel kDup("DUP", duplicate);
const Kernel kGetRows("GET_ROWS", get_rows);
const Kernel kSetRows("SET_ROWS", set_rows, 2);

}  // namespace

void copy(const Node& node, const Tensor& from, const Tensor& to) {
  require(from.size() == to.size(), "the operands differ in size");
  for_spans(node, to, 2, [&](const RowSpan& span) {
    copy_span(from, start_of(to, span.row) + span.first, to, span);
  });
}

}  // namespace ggnb
