// Gated linear units: an activation of one operand, or half of each row, times the other.
#include "core/routines.h"
#include "kernels/activations.h"
#include "kernels/spans.h"

namespace ggnb {
namespace {

// Sets `dst` with `apply(gate, up, y, count)`.
template <class Apply>
void gate_spans(const Node& node, const Apply& apply) {
  const Tensor &gates = node.src(0), &ups = node.src(node.has(1));
  const int64_t half = node.has(1) ? 0 : node.dst.ne[0];
  const int64_t gate_start = node.integer(1) ? half : 0;
  for_spans(node, node.dst, 4, [&](const RowSpan& span) {
    RowSpan::Buffer gate_spare, up_spare;
    const float* gate = span.read(gates, gate_spare, gate_start);
    const float* up = span.read(ups, up_spare, half - gate_start);
    span.write(node.dst, [&](float* y) { apply(gate, up, y, span.count); });
  });
}

template <Activation activation>
void gated(const Node& node) {
  gate_spans(node, [&](const float* gate, const float* up, float* y, int64_t count) {
    activation(node, gate, y, count);
    routines().arithmetic(Arithmetic::mul, y, up, y, count);
  });
}

void reglu(const Node& node) {
  gate_spans(node, [](const float* gate, const float* up, float* y, int64_t count) {
    for (int64_t i = 0; i < count; ++i) y[i] = gate[i] > 0 ? gate[i] * up[i] : 0;
  });
}

// g × sigmoid(slope × g) × (u + bias), where g and u are the operands within a limit.
void limited(const Node& node, float slope, float bias) {
  const float limit = node.real(3);
  gate_spans(node, [&](const float* gate, const float* up, float* y, int64_t count) {
    for (int64_t i = 0; i < count; ++i) y[i] = std::min(gate[i], limit);
    routines().swish(y, slope, y, count);
    for (int64_t i = 0; i < count; ++i) y[i] *= std::min(std::max(up[i], -limit), limit) + bias;
  });
}

const Kernel kGeglu("GEGLU", gated<gelu>);
const Kernel kGegluErf("GEGLU_ERF", gated<gelu_erf>);
const Kernel kGegluQuick("GEGLU_QUICK", gated<gelu_quick>);
const Kernel kReglu("REGLU", reglu);
const Kernel kSwiglu("SWIGLU", gated<silu>);
const Kernel kSwigluClamp("SWIGLU_CLAMP", [](const Node& node) { limited(node, 1, 0); });
const Kernel kSwigluOai("SWIGLU_OAI", [](const Node& node) { limited(node, node.real(2), 1); });

}  // namespace
}  // namespace ggnb
