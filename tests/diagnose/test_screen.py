"""By default the native kernels clear nodes first, and pass nothing that the reference flags."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import _native, ops
from ggnb._backends import reference
from ggnb._diagnose.audit.limits import Bound
from ggnb._diagnose.isolate import dense
from support import op_table, recordings
from support.op_table import CASES
from support.tampering import tampered

SLOW = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")


def from_ggml(value):
    """As if a program had computed it."""
    value.trace.metadata = {"ggnb.ggml_version": "1.0.0"}
    return value


def verdicts(value):
    return [gg.audit(value, backend=backend).verdict for backend in (None, "reference")]


def agreement(actual, expected, bound):
    both = (dense(np.asarray(x, np.float32)) for x in (actual, expected))
    return _native.agreement(*((x.buffer, "f32", *x.layout[1:]) for x in both), bound)


@pytest.mark.parametrize("length", [1, 7, 63, 64, 577, 20_000])
@pytest.mark.parametrize("field", Bound._fields[1:])
def test_the_native_bound_is_numpys(length, field):
    rng = np.random.default_rng(length)
    expected = (rng.standard_normal((1, 2, 3, length)) ** 3).astype(np.float32)
    actual = expected + rng.normal(0, 1e-3, expected.shape).astype(np.float32)
    bound = Bound(1e-6, **{field: 1e-3})
    e, d = expected.astype(float), actual.astype(float) - expected
    limit = bound.of(np.abs(e))
    sums = [x.sum() for x in (d * d, e * e, d * e / limit**2, (e / limit) ** 2)]
    *found, degenerate = agreement(actual, expected, bound)
    assert found == pytest.approx([np.abs(d / limit).max(), *sums], rel=1e-7)
    assert not degenerate


@pytest.mark.parametrize(
    ("actual", "expected", "excess", "degenerate"),
    [
        ([1, -np.inf], [1, -np.inf], 0, True),
        ([1, np.inf], [1, -np.inf], np.inf, True),
        ([1, np.nan], [1, np.nan], np.inf, True),
        ([1, np.nan], [1, 2], np.inf, True),
        ([[1, 2], [0, 0]], [[1, 2], [0, 0]], 0, True),
        ([1, 0], [1, 0], 0, False),
    ],
)
def test_values_that_f32_may_have_lost(actual, expected, excess, degenerate):
    found = agreement(actual, expected, Bound(1e-9, 1e-6, 1e-6, 1e-6, 1e-6))
    assert (found[0], found[-1]) == (excess, degenerate)


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith(SLOW)])
def test_errors_around_the_limit_get_the_references_verdict(name, exhaustive, monkeypatch):
    monkeypatch.setattr("ggnb._diagnose.audit.failures.Failures.add", note_a_fault)
    rng = np.random.default_rng(0)
    for node, _ in op_table.examples(name, 10 if exhaustive else 1):
        if node.alias or node.type not in ("f32", "f16", "bf16") or not node.layout.size:
            continue
        value = from_ggml(gg.run(node, backend="reference")[node])
        assert gg.audit(value).ok
        for error in np.geomspace(3e-7, 3e-2, 30 if exhaustive else 4):
            one = value.numpy().astype(float)
            one.flat[rng.integers(one.size)] *= 1 + error
            for wrong in (one, value.numpy() * (1 + error)):
                ours, theirs = verdicts(tampered(value, wrong))
                assert ours == theirs or theirs == "ok"


def test_an_error_on_the_edge_of_the_cheap_limit_is_not_cleared(monkeypatch):
    """RoPE's cheap limit goes by the furthest token, so for the first it exceeds the full one."""
    monkeypatch.setattr("ggnb._diagnose.audit.failures.Failures.add", note_a_fault)
    x = np.random.default_rng(0).standard_normal((2, 1, 64))
    node = ops.rope(ops.tensor(x), ops.tensor([1, 20]))
    value = from_ggml(gg.run(node, backend="reference")[node])
    cheap = 8 * 2.0**-24 * 21 * np.abs(value.numpy()[0]).max()
    found, calls, execute = [], [], reference.execute
    monkeypatch.setattr(reference, "execute", lambda *given: calls.append(1) or execute(*given))
    for share in (0.8, 0.95, 1.05):
        wrong = value.numpy().astype(float)
        wrong[0, 0, 0] += share * cheap
        calls.clear()
        found.append((gg.audit(tampered(value, wrong)).ok, bool(calls)))
    assert found == [(True, False), (True, True), (False, True)]


def note_a_fault(failures, miss, expected):
    """Without the search for its cause."""
    failures.ledger.incomplete("a node is wrong", "")


def test_an_overflow_that_the_native_kernel_shares_is_left_to_the_reference(monkeypatch):
    node = ops.rms_norm(ops.tensor(np.full((2, 64), 3e30, np.float32)), eps=1e-5)
    value = from_ggml(gg.run(node, backend="reference")[node])
    zeros = tampered(value, np.zeros(value.shape))
    monkeypatch.setattr("ggnb._diagnose.isolate.execute", overflowing)
    assert verdicts(zeros) == ["findings", "findings"]


def overflowing(backend, plan, buffers, options):
    """The native kernels give zeros."""
    store = reference.execute(plan, buffers, options)
    if backend == "native":
        store.buffers = {node: np.zeros_like(buffer) for node, buffer in store.buffers.items()}
    return store


def test_a_healthy_recording_hardly_needs_the_reference(monkeypatch):
    trace, calls, execute = recordings.tiny("llama-dense").first(), [], reference.execute
    monkeypatch.setattr(reference, "execute", lambda *given: calls.append(1) or execute(*given))
    report = gg.audit(trace)
    report.raise_if_failed(strict=True)
    assert len(calls) < len(report.tables["nodes"].rows) / 10
    calls.clear()
    gg.audit(trace, backend="reference")
    assert len(calls) >= len(report.tables["nodes"].rows)
