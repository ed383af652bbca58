"""The limits, op by op: wide enough for real ggml, and too narrow for a factor of 1.001."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.types import TYPES
from ggnb._core.value import strided_of
from ggnb._diagnose.isolate import isolate
from ggnb._diagnose.pieces import pieces
from support import op_table, oracle, rounding
from support.op_table import CASES
from support.tampering import tampered

# Their encoders take seconds to start, and the limits treat them like any other block type.
SLOW = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


def examples(name, count):
    """The Values of one case's nodes on the reference backend, with ggml's call for each."""
    for node, call in op_table.examples(name, count):
        if not node.alias:
            yield gg.run(node, backend="reference")[node], call


def by_ggml(value, release="1.0", call=None):
    """`value` as real ggml computes it."""
    theirs = oracle.computed_by_ggml(value.tensor, release=release, call=call)
    result = tampered(value, theirs.reshape(value.shape))
    result.trace.metadata = {"ggnb.ggml_version": "1.0.0" if release == "1.0" else "0.12.0"}
    return result


def is_one_op(value):
    """With several, the inputs of ggml's last node would differ from ours in the last bit."""
    return all(source is None or source.owner.op == "NONE" for source in value.tensor.src)


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith(SLOW)])
def test_ggml_passes_and_a_factor_of_1_001_does_not(name, exhaustive):
    for value, call in examples(name, 60 if exhaustive else 4):
        stored = value.tensor.layout.type
        if not is_one_op(value) or stored.quantised:
            continue
        theirs = by_ggml(value, CASES[name].release, call)
        for backend in (None, "reference", "native"):
            gg.audit(theirs, backend=backend).raise_if_failed(strict=True)
        values = theirs.numpy()
        if stored.name == "f32" and (np.abs(values[np.isfinite(values)]) > 0.1).sum() > 16:
            assert gg.audit(tampered(theirs, values * np.float64(1.001))).findings


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith(SLOW)])
def test_the_pieces_of_a_node_make_up_the_whole(name):
    for value, _ in examples(name, 3):
        node, result = isolate(value.trace, value.tensor), strided_of(value)
        covered = np.zeros(value.ne[::-1], int)
        for piece in pieces(node, result, budget=24):
            ours, theirs = piece.node.compute().numpy(), piece.result.numpy()
            # Both are sums in f64, of which the order can decide the last rounding.
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 2 * rounding.F32)
            for index in np.ndindex(theirs.shape[:3]):
                *row, start = piece.place((*index, 0))
                covered[*row, start : start + theirs.shape[3]] += 1
        assert covered.max() == 1
        assert covered.min() == 1 or value.op == "SET_ROWS"


def hard_nodes():
    """Cancellation, outliers and great lengths, where a fixed tolerance fails."""
    random = np.random.default_rng(0)
    normal, tensor = random.standard_normal, ops.tensor
    halves = np.repeat([1.0, -1.0], 4096) * random.uniform(0.9, 1.1, (8, 8192))
    outliers = normal((6, 1024)) * np.where(np.arange(1024) % 300 == 7, 3000, 1)
    uneven = normal((64, 1024)) * np.logspace(-4, 2, 64)[:, None]
    heads = tensor(normal((4, 2, 128)))
    yield "cancelling product", ops.mul_mat(tensor(halves), tensor(np.ones((3, 8192))))
    yield "equal terms", ops.mul_mat(tensor(np.full((4, 16384), 0.1)), tensor(np.ones(16384) / 3))
    yield "uneven rows", ops.mul_mat(tensor(uneven), tensor(outliers))
    for type in ("q4_1", "q4_K", "q2_K", "q6_K"):
        weights = oracle.quantised(uneven, type)
        yield f"{type} and outliers", ops.mul_mat(weights, tensor(outliers))
        yield f"{type} and one sign", ops.mul_mat(weights, tensor(np.abs(normal((9, 1024))) + 1))
    yield "norm far from zero", ops.norm(tensor(normal((8, 4096)) + 30), eps=1e-5)
    yield "long cumsum", ops.cumsum(tensor(normal((2, 50000))))
    yield "cancelling sums", ops.sum_rows(tensor(halves))
    yield "sharp softmax", ops.soft_max(tensor(normal((16, 5000)) * 300), scale=0.125)
    image = normal((16, 12, 12)) * np.where(random.random((16, 12, 12)) < 0.02, 300, 1)
    yield "bicubic and outliers", ops.interpolate(tensor(image), (31, 29, 16), mode="bicubic")
    for function in (ops.gelu, ops.gelu_erf, ops.gelu_quick, ops.silu, ops.expm1, ops.softplus):
        yield function.__name__, function(tensor(np.linspace(-110, 15, 20001)))
    for position in (1000, 32768, 1_000_000):
        where = tensor(np.arange(position, position + 4))
        yield f"rope at {position}", ops.rope(heads, where, freq_base=1e6, mode="neox")
        yarn = {"freq_scale": 0.25, "ext_factor": 1.0, "n_ctx_orig": 4096}
        yield f"yarn at {position}", ops.rope(heads, where, **yarn)
    for type in ("f16", "q8_0"):
        k, v = (tensor(normal((2, 2048, 64)) * size + 1, type=type) for size in (8, 1))
        yield f"{type} attention", ops.flash_attn_ext(tensor(normal((4, 3, 64))), k, v, scale=0.125)


@pytest.mark.parametrize("release", ["1.0", "b9222"])
def test_limits_hold_in_hard_cases_and_stay_tight(release):
    for name, node in hard_nodes():
        theirs = by_ggml(gg.run(node)[node], release)
        report = gg.audit(theirs)
        assert report.ok, (name, report)
        in_the_noise = (
            name in ("cancelling product", "cancelling sums") or "sums" in report.notes[0]
        )
        assert in_the_noise or gg.audit(tampered(theirs, theirs.numpy() * 1.001)).findings, name


@pytest.mark.parametrize(
    "type",
    [t for t in TYPES.values() if t.quantised and t.name not in (*SLOW, "q8_1", "q8_K")],
    ids=lambda t: t.name,
)
def test_weight_types(type):
    random = np.random.default_rng(1)
    weights = oracle.quantised(random.standard_normal((16, 512)), type.name)
    node = ops.mul_mat(weights, ops.tensor(random.standard_normal((9, 512))))
    theirs = by_ggml(gg.run(node)[node])
    assert gg.audit(theirs).notes == [f"Matched: {type.dot} activations (1)."]
    (finding,) = gg.audit(tampered(theirs, theirs.numpy() * 1.001)).findings
    assert "is 1.001 times" in finding.message


@pytest.mark.parametrize("release", ["1.0", "b9222"])
@pytest.mark.parametrize("type", ["q8_0", "q4_1"])
def test_activations_on_ties_match_each_releases_quantiser(release, type, backend):
    random = np.random.default_rng(2)
    ties = random.integers(-126, 126, (4, 64)) + 0.5
    ties[:, ::32] = 127
    node = ops.mul_mat(ops.tensor(random.standard_normal((8, 64)), type=type), ops.tensor(ties))
    report = gg.audit(by_ggml(gg.run(node)[node], release), backend=backend)
    assert report.ok
    size = np.linalg.norm(gg.run(node)[node].numpy())
    assert np.sqrt(report.about.errors[0]) * size <= rounding.limit(node).total


def test_a_cache_write_may_break_ties_either_way_but_not_miss_by_a_step():
    ties = np.random.default_rng(3).integers(-126, 126, (4, 32)) + 0.5
    ties[:, 0], ties[2, 5] = 127, 40
    cache = ops.tensor(np.zeros((8, 32)), type="q8_0")
    node = ops.set_rows(cache, ops.tensor(ties), ops.tensor([1, 2, 5, 6]))
    ours = gg.run(node)[node]
    theirs = by_ggml(ours, "b9222")
    assert (theirs.numpy() != ours.numpy()).any()
    assert gg.audit(theirs).ok
    wrong = theirs.numpy()
    wrong[5, 5] += 1
    (finding,) = gg.audit(tampered(theirs, wrong)).findings
    assert "[5, 5] is 41, not 40" in finding.message
