// Functions of one element.
#include "core/routines.h"
#include "kernels/activations.h"
#include "kernels/spans.h"

namespace ggnb {
namespace {

float tanh_gelu(float x) {
  return 0.5f * x * (1 + std::tanh(0.79788456f * x * (1 + 0.044715f * x * x)));
}

// ggml looks GELU up by the f16 nearest to x, in a table of f16.
float table_gelu(float x) {
  static const auto table = [] {
    std::array<uint16_t, 65536> entries;
    for (int half = 0; half < 65536; ++half) entries[half] = to_f16(tanh_gelu(from_f16(half)));
    return entries;
  }();
  return x <= -10 ? 0 : x >= 10 ? x : from_f16(table[to_f16(x)]);
}

}  // namespace

void silu(const Node&, const float* x, float* y, int64_t count) {
  routines().swish(x, 1, y, count);
}

void gelu_quick(const Node& node, const float* x, float* y, int64_t count) {
  routines().swish(x, 1.702f, y, count);
  if (node.dst.type == Type::f16) node.round_to(Type::f16, y, count);  // ggml has a table for f16
}

void gelu(const Node& node, const float* x, float* y, int64_t count) {
  const bool table = node.rounding && (node.dst.type == Type::f32 || node.dst.type == Type::f16);
  std::transform(x, x + count, y, table ? table_gelu : tanh_gelu);
}

void gelu_erf(const Node&, const float* x, float* y, int64_t count) {
  std::transform(x, x + count, y, [](float v) { return 0.5f * v * std::erfc(v * -0.70710678f); });
}

namespace {

template <Activation activation>
void activate(const Node& node) {
  map_spans(node, 4, [&](const float* x, float* y, int64_t n) { activation(node, x, y, n); });
}

template <class Function>
void map(const Node& node, const Function& f) {
  map_spans(node, 4, [&](const float* x, float* y, int64_t n) { std::transform(x, x + n, y, f); });
}

float hard_sigmoid(float x) { return std::fmin(1.0f, std::fmax(0.0f, (x + 3) / 6)); }

void xielu(const Node& node) {
  const float alpha_n = node.real(1), alpha_p = node.real(2), beta = node.real(3);
  const float eps = node.real(4);
  map(node, [=](float x) {
    return (x > 0 ? alpha_p * x * x : (std::expm1(std::fmin(x, eps)) - x) * alpha_n) + beta * x;
  });
}

void leaky_relu(const Node& node) {
  map(node, [slope = node.real(0)](float x) { return (x > 0 ? x : 0) + slope * (x < 0 ? x : 0); });
}

void clamp(const Node& node) {
  map(node, [low = node.real(0), high = node.real(1)](float x) {
    const float capped = x < high ? x : high;
    return capped > low ? capped : low;
  });
}

#define GGNB_OF_X(op, value) \
  Kernel(op, [](const Node& node) { map(node, [](float x) -> float { return value; }); })

const Kernel kKernels[] = {
    GGNB_OF_X("ABS", std::fabs(x)),
    GGNB_OF_X("CEIL", std::ceil(x)),
    GGNB_OF_X("COS", std::cos(x)),
    GGNB_OF_X("ELU", x > 0 ? x : std::expm1(x)),
    GGNB_OF_X("EXP", std::exp(x)),
    GGNB_OF_X("EXPM1", std::expm1(x)),
    GGNB_OF_X("FLOOR", std::floor(x)),
    GGNB_OF_X("HARDSIGMOID", hard_sigmoid(x)),
    GGNB_OF_X("HARDSWISH", (x * hard_sigmoid(x))),
    GGNB_OF_X("LOG", std::log(x)),
    GGNB_OF_X("NEG", -x),
    GGNB_OF_X("RELU", x > 0 ? x : 0),
    GGNB_OF_X("ROUND", std::round(x)),
    GGNB_OF_X("SGN", (x > 0) - (x < 0)),
    GGNB_OF_X("SIGMOID", 1 / (1 + std::exp(-x))),
    GGNB_OF_X("SIN", std::sin(x)),
    GGNB_OF_X("SOFTPLUS", x > 20 ? x : std::log1p(std::exp(x))),
    GGNB_OF_X("SQR", (x * x)),
    GGNB_OF_X("SQRT", std::sqrt(x)),
    GGNB_OF_X("STEP", x > 0),
    GGNB_OF_X("TANH", std::tanh(x)),
    GGNB_OF_X("TRUNC", std::trunc(x)),
    Kernel("CLAMP", clamp),
    Kernel("GELU", activate<gelu>),
    Kernel("GELU_ERF", activate<gelu_erf>),
    Kernel("GELU_QUICK", activate<gelu_quick>),
    Kernel("LEAKY_RELU", leaky_relu),
    Kernel("SILU", activate<silu>),
    Kernel("XIELU", xielu),
};

}  // namespace
}  // namespace ggnb
