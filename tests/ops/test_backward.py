"""`gg.backward` against `jax.grad` of the forward formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.graph import in_order
from ggnb._core.strided import Strided
from ggnb._core.types import TYPES
from ggnb.ops._namespace import Namespace, Packed
from ggnb.ops._op import OPS
from support import rounding
from support.op_table import examples

# The cases of `ggml_compute_backward` in ggml 1.0 and in b9222.
DIFFERENTIABLE = """
ABS ACC ADD ADD1 CONT COS CPY CROSS_ENTROPY_LOSS DIAG_MASK_INF DIAG_MASK_ZERO DIV DUP EXP EXPM1
GET_ROWS IM2COL LOG MEAN MUL MUL_MAT NEG PERMUTE POOL_2D RELU REPEAT REPEAT_BACK RESHAPE RMS_NORM
ROPE SCALE SET SGN SIGMOID SILU SIN SOFT_MAX SOFTPLUS SQR SQRT STEP SUB SUM SUM_ROWS SWIGLU
TRANSPOSE TRI VIEW
"""
NAMES = """
view reshape permute cont dup cast-f16 cpy window-set window-acc get_rows-f32 repeat repeat_back
binary-add binary-sub binary-mul binary-div add1 unary-abs unary-sgn unary-neg unary-step
unary-relu unary-sigmoid unary-silu unary-exp unary-expm1 unary-softplus unary-sqr unary-sin
unary-cos positive-sqrt positive-log scale glu-swiglu reduction-sum reduction-sum_rows
reduction-mean norm-rms_norm tri-lower diag_mask-diag_mask_zero mul_mat-f32 mul_mat-q4_K
rope-normal rope-neox rope-imrope rope-vision soft_max cross_entropy-loss im2col-1d im2col-2d
convolution-conv_2d convolution-conv_1d_dw pool_2d-max pool_2d-avg
"""


class Differentiable(Namespace):
    erf = scan = None

    def scatter_rows(self, into, index, rows, add=False):
        return into.at[index].add(rows) if add else into.at[index].set(rows)

    def matmul(self, a, b):
        return a @ b

    def project(self, x, weights):
        return x @ weights.data.mT


def positions(layout):
    """Where each element lies in its buffer, counted in elements."""
    size, block = layout.type.size, layout.type.block
    steps = [layout.nb[0] // size, *(step // size * block for step in layout.nb[1:])]
    grid = np.indices(layout.ne[::-1])
    return layout.offset // size * block + np.tensordot(steps[::-1], grid, 1)


def jax_gradients(loss, params):
    xp = Differentiable(jnp, np.float64, "none")
    order = in_order([loss])
    leaves = {t: Strided(t.data(), t.layout).numpy().ravel() for t in order if t.op == "NONE"}

    def forward(values):
        buffers = {t: jnp.asarray(data, float) for t, data in leaves.items()}
        buffers |= zip(params, values, strict=True)

        def operand(t):
            values = buffers[t.owner][positions(t.layout)]
            if t.layout.type.integer:
                return Packed(TYPES["i64"], values.astype(int))
            return Packed(TYPES["f64"], values)

        for node in (t for t in order if t.op != "NONE" and not t.alias):
            value = xp.evaluate(node, [source and operand(source) for source in node.src])
            if node.type == "f16":
                value += jax.lax.stop_gradient(value.astype("float16") - value)
            whole = buffers[node.over] if node.over else jnp.zeros(node.layout.size)
            buffers[node] = whole.at[positions(node.layout)].set(value)
        return operand(loss).data.sum()

    with jax.enable_x64(True):
        return jax.jit(jax.grad(forward))([leaves[t].astype(np.float64) for t in params])


def check(node, backends=("reference", "native")):
    """Compare the gradients of a random weighting of the elements of `node`."""
    weights = ops.tensor(np.random.default_rng(0).standard_normal(node.ne[::-1]))
    loss = ops.sum(ops.mul(weights, node))
    graph = gg.backward(loss)
    params = [t for t in graph if "param" in t.flags]
    expected = jax_gradients(loss, params)
    traces = [gg.run(graph, backend=backend, rounding="none") for backend in backends]
    for param, gradient in zip(params, map(np.asarray, expected), strict=True):
        grads = [trace[param].grad for trace in traces]
        limit = rounding.limit(grads[0].tensor, rounding="none", sides=1)
        noticed = 2e-5 if gradient.size > 1 else 2e-4  # a lone sum may nearly cancel
        assert limit.used(gradient * (1 + noticed), gradient) > 1 or not gradient.any()
        for grad in grads:
            assert (grad.ne, grad.type) == (param.ne, "f32")
            limit.check(grad.numpy(), gradient, grad.tensor)


def trainable(*shape, name=""):
    values = np.random.default_rng([*shape, *name.encode()]).standard_normal(shape)
    return ops.tensor(values, name=name, param=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES.split())
def test_gradient_agrees_with_jax(name, exhaustive):
    drawn = examples(name, 10 if exhaustive else 1, param=True)
    nodes = [node for node, _ in drawn if not node.layout.type.integer]  # dup copies those too
    assert nodes
    for node in nodes:
        check(node)


def test_the_ops_that_ggml_differentiates_have_rules_and_cases():
    expected = set(DIFFERENTIABLE.split())
    assert {name for name, op in OPS.items() if op.gradient} == expected
    tested = {
        t.op for name in NAMES.split() for node, _ in examples(name, 1) for t in gg.Graph(node)
    }
    assert expected - tested == {"DIAG_MASK_INF"}  # which the attention below has


@pytest.mark.slow
def test_a_transformer_block_on_every_backend():
    table, wq, wk, up = trainable(7, 8), trainable(16, 8), trainable(8, 8), trainable(16, 16)
    positions = ops.tensor([0, 1, 2, 3, 4])
    x = ops.rms_norm(ops.get_rows(table, ops.tensor([3, 1, 3, 0, 6])), eps=1e-5)
    q = ops.rope(ops.reshape(ops.mul_mat(wq, x), (4, 4, 5)), positions)
    k = ops.permute(ops.reshape(ops.mul_mat(wk, x), (4, 2, 5)), 0, 2, 1, 3)
    scores = ops.mul_mat(k, ops.permute(q, 0, 2, 1, 3)) * 0.1
    mixed = ops.mul_mat(ops.transpose(k), ops.soft_max(ops.diag_mask_inf(scores)))
    y = ops.swiglu(ops.mul_mat(up, ops.cont(ops.permute(mixed, 0, 2, 1, 3), ne=(16, 5)) / 8))
    check(ops.mul_mat(table, y + x), ("reference", "jax", "native"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda w: ops.view(w, (3, 4), nb=4),  # overlapping rows
        lambda w: ops.view(w, (3, 2), nb=(8, 24), offset=4),  # every other element
        lambda w: ops.view(ops.view(w, (2, 2), nb=w.nb), 9),  # wider than its source
        lambda w: ops.swiglu(ops.view(w, (5, 4), nb=w.nb), swapped=True),
        lambda w: ops.mul_mat(ops.reshape(w, (3, 2, 2, 2)), trainable(4, 6, 2, 3)),
        lambda w: ops.get_rows(ops.reshape(w, (3, 2, 2, 2)), ops.tensor([[[1], [0]], [[1], [1]]])),
        lambda w: ops.view(ops.cast(w, "f16"), (2, 2), nb=12, offset=2),
    ],
)
def test_cases_that_ggml_gets_wrong_or_refuses(build):
    check(build(trainable(4, 6)))


def test_gradients_are_named_flagged_and_kept():
    a, b, unused = (trainable(3, name=name) for name in "abc")
    hidden = (a + b).named("hidden")
    loss = ops.sum(ops.sqr(hidden) + ops.step(unused)).named("loss")
    graph = gg.backward(loss)
    trace = gg.run(graph, backend="reference")
    assert "loss" in loss.flags
    assert [t.name for t in graph.outputs] == ["loss", "grad for a", "grad for b", "grad for c"]
    for name in ("a", "b", "hidden"):
        assert trace[name].grad == trace[f"grad for {name}"]
        np.testing.assert_array_equal(trace[name].grad.numpy(), 2 * trace["hidden"].numpy())
    assert not trace["c"].grad.numpy().any()
    assert gg.run(graph, backend="reference", keep="loss")["a"].grad.complete


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: ops.sum(ops.tanh(w).named("t")), r"t \(node 1, TANH\): .* gradient for TANH"),
        (lambda w: ops.sum(ops.soft_max(w, w)), "SOFT_MAX has no gradient for its operand mask"),
        (lambda w: ops.sqr(w), r"must be one number, but .* has ne \(3,\)\. Use ops\.sum"),
        (lambda w: ops.sum(ops.tensor([1.0])), "depends on no parameter"),
        (lambda w: gg.Graph(w), "operands are tensors, but got Graph"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(gg.Error, match=f"^backward: .*{message}"):
        gg.backward(build(trainable(3)))


def test_ops_without_a_gradient_may_stand_beside_the_path():
    w = trainable(3)
    constant = ops.tanh(ops.tensor([1.0, 2.0, 3.0]))
    picked = ops.get_rows(ops.reshape(w, (1, 3)), ops.argmax(w))
    trace = gg.run(gg.backward(ops.sum(w * constant) + picked), backend="reference")
    best = np.arange(3) == trace[w].numpy().argmax()
    expected = np.tanh([1, 2, 3]) + best
    np.testing.assert_allclose(trace[w].grad.numpy(), expected, rounding.steps_limit(2))


def test_a_long_chain_needs_no_recursion():
    y = w = ops.tensor([1.0], param=True)
    for _ in range(3000):
        y = y + w
    assert gg.run(gg.backward(y))[w].grad.numpy() == [3001]
