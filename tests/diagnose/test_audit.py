import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.tensor import Tensor
from ggnb._diagnose import isolate
from support import rounding
from support.tampering import computed, tampered

RANDOM = np.random.default_rng(0)


def normal(*shape, type="f32", name=""):
    return ops.tensor(np.random.default_rng(shape).standard_normal(shape), type=type, name=name)


def block(type="q8_0"):
    """A small transformer block."""
    x = normal(5, 128, name="x")
    h = ops.rms_norm(x, eps=1e-5) * normal(128)
    heads = ops.reshape(ops.mul_mat(normal(128, 128, type=type), h), (32, 4, 5))
    q = ops.rope(heads, ops.tensor(np.arange(5))).named("q")
    k = ops.cast(ops.permute(q, 0, 2, 1, 3), "f16")
    mask = ops.tensor(np.triu(np.full((5, 5), -np.inf), 1), type="f16")
    mixed = ops.flash_attn_ext(ops.permute(q, 0, 2, 1, 3), k, k, mask, scale=0.01)
    up = ops.mul_mat(normal(64, 128, type=type), ops.reshape(mixed, (128, 5)) + x).named("up")
    return gg.Graph(ops.soft_max(ops.gelu(up * 0.02) + ops.silu(up * 0.03)).named("out"))


def only_finding(trace, index, values, **options):
    (finding,) = gg.audit(gg.run(trace.graph, patch={index: values}), **options).findings
    assert finding.index == trace[index].index
    return finding


def test_a_healthy_run_is_checked_in_full(backend):
    trace = gg.run(block())
    report = gg.audit(trace, backend=backend)
    assert (report.ok, report.checked, report.unchecked) == (True, len(trace.graph.nodes), [])
    matched = {row["op"]: row["arithmetic"] for row in report.tables["nodes"].rows}
    assert matched["MUL_MAT"] == "q8_0 activations"
    assert (matched["GELU"], matched["ROPE"], matched["CPY"]) == ("f16 table", "f32", "exact")
    assert sum(row["nodes"] for row in report.tables["arithmetic"].rows) == len(report.about.errors)
    up = trace["up"]
    rounding.assert_close(report.about.reference(up.index), up.numpy(), rounding.alone(up))
    assert report.about.reference(trace["x"].index) is None


def test_unrounded_activations_are_legitimate_too():
    report = gg.audit(gg.run(block(), rounding="none"))
    assert report.notes == ["Matched: f32 (13); exact (1)."]


@pytest.mark.parametrize("type", ["f32", "f16", "q8_0", "q4_1"])
@pytest.mark.parametrize("factor", [1.001, 0.999])
def test_any_one_node_slightly_off_is_flagged_alone(type, factor):
    trace = gg.run(block(type))
    for value in computed(trace):
        finding = only_finding(trace, value.index, value.numpy().astype(np.float32) * factor)
        if value.type == "f32":
            assert finding.kind == "scaled result"
            assert f"is {factor} times what its inputs give" in finding.message
        rounding.assert_close(
            finding.about.expected(), value.numpy(), rounding.alone(value), sides=1
        )


def test_the_chosen_backend_does_all_the_recomputing(backend, monkeypatch):
    used, execute = set(), isolate.execute
    monkeypatch.setattr(isolate, "execute", lambda b, *rest: used.add(b) or execute(b, *rest))
    trace = gg.run(ops.mul_mat(normal(8, 64, type="q8_0"), normal(3, 64)).named("y"))
    only_finding(trace, "y", trace["y"].numpy() * 1.001, backend=backend)
    assert used == {backend}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "factor", "told"),
    [
        (np.s_[70, 40_000], 1.01, "has one wrong element (NMSE"),
        (np.s_[70], 1.01, "is wrong in one row, [70, :] ("),
        (np.s_[64:80, 128:160], -1, "is wrong in one region, [64:80, 128:160] ("),
        (np.s_[:, 49_984:], 0, "[:, 49984:50000]; the kernel seems not to have written there"),
        (np.s_[3, 5], np.nan, "has one wrong element ([3, 5] is NaN, not "),
    ],
)
def test_a_small_part_of_a_large_result(where, factor, told):
    trace = gg.run(ops.mul_mat(normal(50_000, 64, type="q8_0"), normal(80, 64)))
    values = trace[0].numpy()
    values[where] *= factor
    assert told in only_finding(trace, 0, values).message


@pytest.mark.parametrize("op", [ops.rms_norm, ops.cont, ops.silu])
def test_a_kernel_that_ignores_strides(op):
    fused = normal(6, 96, name="qkv")
    view = ops.view(fused, (32, 6), nb=fused.nb, offset=128).named("k")
    flat = ops.view(fused, (32, 6), offset=128)
    options = {"eps": 1e-5} if op is ops.rms_norm else {}
    trace = gg.run(ops.sqr(op(view, **options).named("y")))
    finding = only_finding(trace, "y", gg.run(op(flat, **options))[-1].numpy())
    assert finding.kind == "strides ignored"
    assert "read k (node 0, VIEW) as if contiguous" in finding.message
    assert "ggml_cont" in finding.fix


def test_a_kernel_that_ignores_an_offset_or_adds_one():
    x = normal(4, 64)
    trace = gg.run(ops.neg(ops.view(x, 64, offset=256)).named("y"))
    assert only_finding(trace, "y", -trace[x].numpy()[0]).kind == "offset ignored"
    assert "plus 0.5" in only_finding(trace, "y", trace["y"].numpy() + 0.5).message
    noise = RANDOM.standard_normal(64)
    assert "in 64 of 64 elements" in only_finding(trace, "y", noise).message


def test_a_message_shows_enough_digits_to_tell_the_values_apart():
    value = gg.run(ops.neg(ops.tensor([6.748, 0.0])))[0]
    assert (
        "[0] is -6.7547, not -6.748" in gg.audit(tampered(value, [-6.7547, 0])).findings[0].message
    )


TIED = [[3, 1, 3, 0, 1, 2]]


@pytest.mark.parametrize(
    ("make", "right", "wrong"),
    [
        (lambda x: ops.top_k(x, 4), [[0, 2, 5, 1], [4, 5, 2, 0]], [[0, 2, 5, 3], [0, 0, 5, 1]]),
        (ops.argsort, [[3, 1, 4, 5, 0, 2], [3, 4, 1, 5, 2, 0]], [[3, 1, 5, 4, 0, 2]]),
        (ops.argmax, [[0], [2]], [[5], [6], [-1]]),
    ],
)
def test_ties_may_break_either_way(make, right, wrong):
    value = gg.run(make(ops.tensor(TIED, type="f32")))[0]
    for indices in right:
        assert gg.audit(tampered(value, indices)).ok
    for indices in wrong:
        assert "ties do not explain it" in gg.audit(tampered(value, indices)).findings[0].message


@pytest.mark.parametrize("row", [700, 3])
def test_a_write_into_a_cache_is_checked_in_its_rows_and_outside_them(row):
    write = ops.set_rows(normal(1000, 32, type="f16"), normal(2, 32), ops.tensor([700, 9]))
    value = gg.run(write)[write]
    assert gg.audit(value).ok
    values = value.numpy()
    values[row] = 0
    assert f"one row, [{row}, :]" in gg.audit(tampered(value, values)).findings[0].message


def test_what_cannot_be_recomputed_is_unchecked_with_the_reason():
    x = normal(8)
    custom = Tensor("MAP_CUSTOM1", x.layout, (x,), name="custom", opaque="it is a callback")
    report = gg.audit(gg.Trace(gg.Graph(custom), gg.Graph(x).store, title="t"))
    assert report.unchecked == [("custom", "MAP_CUSTOM1", "it is a callback")]
    assert not report.ok

    report = gg.audit(gg.run(ops.sqr(ops.neg(ops.abs(x).named("a")).named("b")), keep="a"))
    assert (report.ok, report.checked) == (True, 1)
    assert [entry.reason for entry in report.unchecked] == [
        "it has no values: keep= left it out of the run",
        "an input has no values: keep= left it out of the run",
    ]
    with pytest.raises(gg.Error, match="2 unchecked"):
        report.raise_if_failed(strict=True)


def test_an_inherited_nan_is_no_finding():
    values = np.ones((2, 64))
    values[1, 7] = np.nan
    trace = gg.run(ops.mul_mat(normal(4, 64, type="q8_0"), ops.silu(ops.tensor(values))))
    assert gg.audit(trace).ok
    other = trace[-1].numpy()
    other[1] = 5
    report = gg.audit(tampered(trace[-1], other))
    assert not report.findings
    assert "holds NaN or Inf" in report.unchecked[0].reason


def test_a_masks_infinities_do_not_excuse_a_node():
    masked = normal(4, 4) + ops.tensor(np.triu(np.full((4, 4), -np.inf), 1))
    trace = gg.run(ops.soft_max(masked))
    assert only_finding(trace, 0, trace[0].numpy() * 1.001).kind == "scaled result"
    assert "is 0, not -Inf" in only_finding(trace, 0, np.tril(trace[0].numpy())).message


def test_empty_tensors_are_fine(backend):
    rows = ops.get_rows(normal(4, 32), ops.tensor(np.zeros(0, np.int32)))
    report = gg.audit(gg.run(ops.sum(ops.mul_mat(normal(3, 32), rows))), backend=backend)
    assert (report.ok, report.checked) == (True, 3)


@pytest.mark.parametrize(
    ("obj", "options", "told"),
    [
        (3, {}, "audit takes a Trace, a Recording, a Value or a path, but got int"),
        (normal(2), {}, "Run it first"),
        ("missing.ggtrace", {}, "missing.ggtrace"),
        (None, {"backend": "cuda"}, "backend is 'reference', 'native' or 'jax'"),
    ],
)
def test_bad_arguments(obj, options, told):
    with pytest.raises(gg.Error, match=told):
        gg.audit(obj, **options)
