"""One fault is one finding, however many nodes have it; and distinct faults stay distinct."""

import dataclasses

import numpy as np

import ggnb as gg
from ggnb import ops
from support.tampering import tampered

RANDOM = np.random.default_rng(0)


def case(fault=None, *, k=160, type="q8_0", tokens=3, backend=None):
    """A graph as test-backend-ops has them: one node, which is always named "out"."""
    w, x = ops.tensor(RANDOM.normal(size=(24, k)), type=type), RANDOM.normal(size=(tokens, k))

    def product(x):
        node = dataclasses.replace(ops.mul_mat(w, ops.tensor(x)).named("out"), backend=backend)
        return gg.run(node)[0]

    right = product(x)
    if fault is None:
        return right.trace
    return tampered(
        right, fault(right.numpy(), lambda counts: product(x * counts).numpy(), k)
    ).trace


def tail(right, weighted, k):
    return weighted(np.arange(k) < k - k % 128)


def head(right, weighted, k):
    return weighted(np.arange(k) >= 32)


def times(factor):
    return lambda right, *_: right * factor


def noise(where):
    def fault(right, *_):
        right[where] += RANDOM.normal(size=right[where].shape)
        return right

    return fault


def test_one_mistake_in_many_shapes_and_types():
    failing = [case(tail, k=k, type=t) for k in (160, 192, 352) for t in ("q8_0", "q4_0")]
    report = gg.audit([*failing, case(k=128), case(k=256), case(k=512, type="q4_0")])
    (finding,) = report.findings
    assert (finding.kind, finding.count) == ("terms dropped", 6)
    assert "ne[0] that is no multiple of 128" in finding.message
    assert len(report.tables["failures"].rows) == 6


def test_other_faults_in_nodes_of_one_name_and_op():
    faults = [tail, head, times(1.5), times(0.5), noise(np.s_[:]), noise(np.s_[1]), times(np.nan)]
    report = gg.audit([case(fault) for fault in faults * 2])
    assert [(finding.kind, finding.count) for finding in report.findings] == [
        ("terms dropped", 2),
        ("terms dropped", 2),
        ("scaled result", 2),
        ("scaled result", 2),
        ("wrong result", 2),
        ("wrong elements", 2),
        ("unexplained NaN", 2),
    ]


def test_what_the_failing_nodes_share():
    def told(failing, passing):
        cases = [case(times(2), **options) for options in failing]
        (finding,) = gg.audit(cases + [case(**options) for options in passing]).findings
        return finding.message

    sizes = [{"tokens": n} for n in (1, 4, 9, 12, 16)]
    assert "src1's ne[1] of 9 or more" in told(sizes[2:], sizes[:2])
    assert "a src0 of type q4_0" in told([size | {"type": "q4_0"} for size in sizes], sizes)
    assert "the backend BLAS" in told([size | {"backend": "BLAS"} for size in sizes], sizes)
    both = [size | {"type": "f16"} for size in sizes]
    assert "both a src0 of type f16 and" in told(both[2:], both[:2] + sizes)
    assert "5 MUL_MAT nodes of the same types, shapes and strides pass" in told(sizes, sizes)
    assert "No MUL_MAT node passes" in told(sizes, [])


def test_a_later_node_gives_the_cause_that_the_first_had_too_few_values_for():
    def trace(rows):
        x = RANDOM.normal(size=(rows, 36)) * np.r_[np.ones(32), np.full(4, 1e-3)]
        value = gg.run(ops.sum_rows(ops.tensor(x)))[0]
        return tampered(value, x[:, :32].sum(-1).reshape(value.shape)).trace

    first, later = trace(1), trace(20)
    assert gg.audit(first).findings[0].kind == "wrong result"
    (finding,) = gg.audit([first, later]).findings
    assert (finding.kind, finding.count, finding.about.trace) == ("terms dropped", 2, first)
