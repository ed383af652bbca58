// Triangles, diagonals, triangular systems and outer products.
#include "kernels/arithmetic.h"
#include "kernels/dense.h"
#include "kernels/matmul.h"

namespace ggnb {
namespace {

// Keeps the elements for which `keep(column - row)` holds.
template <class Keep>
void keep_band(const Node& node, double elsewhere, const Keep& keep) {
  const Tensor& a = node.src(0);
  generate_rows(node, [&](Row r) {
    return [&, r](int64_t i) { return keep(i - r.i1) ? a.get(i, a.repeated(r)) : elsewhere; };
  });
}

void tri(const Node& node) {
  const int lower = node.integer(0) >> 1, strict = node.integer(0) & 1;
  keep_band(node, 0, [&](int64_t above) { return (lower ? -above : above) >= strict; });
}

void diag(const Node& node) {
  keep_band(node, 0, [](int64_t above) { return above == 0; });
}

template <bool zero>
void diag_mask(const Node& node) {
  keep_band(node, zero ? 0 : -INFINITY, [&](int64_t above) { return above <= node.integer(0); });
}

// Forward substitution, one column of the right-hand side at a time.
void solve_tri(const Node& node) {
  const Tensor &a = node.src(0), &b = node.src(1), dst = transposed(node.dst);
  const int64_t n = dst.ne[0];
  node.for_rows(dst, 64 * n, [&](Row r) {
    Scratch<double> memory(n);
    double* x = memory;
    for (int64_t i = 0; i < n; ++i) {
      const double known = sum_of(i, [&](int64_t j) { return a.get(j, i, r.i2, r.i3) * x[j]; });
      x[i] = (b.get(r.i1, i, r.i2, r.i3) - known) / a.get(i, i, r.i2, r.i3);
      node.dst.set(x[i], r.i1, i, r.i2, r.i3);
    }
  });
}

void out_prod(const Node& node) {
  const Dense a(node, node.src(0)), b(node, node.src(1)), out(node.dst.ne);
  matmul(node, transposed(a.tensor()), transposed(b.tensor()), out.tensor());
  out.store(node);
}

const Kernel kDiag("DIAG", diag);
const Kernel kDiagMaskInf("DIAG_MASK_INF", diag_mask<false>);
const Kernel kDiagMaskZero("DIAG_MASK_ZERO", diag_mask<true>);
const Kernel kOutProd("OUT_PROD", out_prod);
const Kernel kSolveTri("SOLVE_TRI", solve_tri);
const Kernel kTri("TRI", tri);

}  // namespace
}  // namespace ggnb
