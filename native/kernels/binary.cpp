// Arithmetic, with the second operand repeated to fill the first.
#include "core/routines.h"
#include "kernels/spans.h"

namespace ggnb {
namespace {

const float* read_repeated(const Tensor& b, const RowSpan& span, RowSpan::Buffer& spare) {
  const Row row = b.repeated(span.row);
  if (span.first + span.count <= b.ne[0]) return b.read(row, span.first, span.count, spare.data());
  const int64_t start = span.first % b.ne[0], period = std::min(span.count, b.ne[0]);
  const int64_t head = std::min(period, b.ne[0] - start);
  b.read_into(row, start, head, spare.data());
  b.read_into(row, 0, period - head, spare.data() + head);
  for (int64_t done = period; done < span.count; done *= 2) {
    std::copy_n(spare.data(), std::min(done, span.count - done), spare.data() + done);
  }
  return spare.data();
}

template <Arithmetic op>
void binary(const Node& node) {
  const Tensor &a = node.src(0), &b = node.src(1);
  require(b.size() > 0, "the second operand is empty");
  for_spans(node, node.dst, 1, [&](const RowSpan& span) {
    RowSpan::Buffer left, right;
    span.write(node.dst, [&](float* y) {
      routines().arithmetic(op, span.read(a, left), read_repeated(b, span, right), y, span.count);
    });
  });
}

void scale(const Node& node) {
  const float factor = node.real(0), bias = node.real(1);
  map_spans(node, 1, [&](const float* x, float* y, int64_t count) {
    routines().affine(x, 0, factor, bias, y, count);
  });
}

const Kernel kAdd("ADD", binary<Arithmetic::add>);
const Kernel kAdd1("ADD1", binary<Arithmetic::add>);
const Kernel kSub("SUB", binary<Arithmetic::sub>);
const Kernel kMul("MUL", binary<Arithmetic::mul>);
const Kernel kDiv("DIV", binary<Arithmetic::div>);
const Kernel kScale("SCALE", scale);

}  // namespace
}  // namespace ggnb
