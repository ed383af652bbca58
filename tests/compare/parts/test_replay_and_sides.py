"""Segments, inputs, and the sides that need no PyTorch."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._diagnose.compare import checkpoints, inputs
from ggnb._diagnose.compare.hypotheses import on_operand
from ggnb._diagnose.compare.modules import Reference
from ggnb._diagnose.compare.replay import Replay, Segment
from support.segments import normal, reference, weights

VALUES = normal(4, 8)
X = ops.tensor(VALUES, name="x")


def only(report):
    (finding,) = report.findings
    return finding.kind, finding.node


def test_a_segment_starts_from_checkpoints_and_rounds_nothing():
    middle = ops.neg(X)
    last = ops.cast(ops.sqr(middle), "f16")
    replay = Replay(gg.run(last))
    replay.fixed[middle] = np.full(32, 1 / 3)
    segment = Segment(replay, last)
    assert ([node.op for node in segment.nodes], segment.edge) == (["SQR", "CPY"], [middle])
    assert set(segment.result()) == {(1 / 3) ** 2}
    assert set(segment.result({last: [on_operand(0, np.negative)]})) == {-((1 / 3) ** 2)}
    assert Segment(replay, last, [middle]).edge == [X]


def test_a_cache_is_carried_to_the_next_evaluation():
    def evaluation(cells):
        cache = ops.tensor(np.full((8, 8), np.nan), name="cache", type="f16")
        return gg.run(ops.cont(ops.set_rows(cache, X, ops.tensor(cells, type="i64"))))

    first, second = Replay(evaluation([0, 1, 2, 3])), Replay(evaluation([3, 4, 5, 6]))
    second.resume(first.state())
    wanted = np.vstack([VALUES[:3], VALUES, np.zeros(8)])
    np.testing.assert_array_equal(second.value(second.graph[-1])[0, 0], wanted)


def test_a_checkpoint_is_laid_over_its_node_in_the_way_that_fits():
    node = ops.cont(ops.transpose(X))
    found = [checkpoints.Candidate(node, ("output",), checkpoints.Role.INPUT)]
    point = checkpoints.resolve(Reference(reference(ops.dup(X))), found, [], VALUES.T.ravel())
    assert (point.node, point.distance(VALUES.T.ravel())) == (node, 0)


def test_an_input_is_paired_by_its_values_before_its_name():
    trace = gg.run(X + ops.tensor(2 * VALUES, name="y"))
    (partner,) = inputs.partners(trace, trace.graph.leaves, {"x": 2 * VALUES})
    assert (partner.leaf.name, partner.error) == ("y", 0)


@pytest.mark.parametrize(
    ("wrong", "place"),
    [
        (lambda: ops.gelu(ops.norm(X, eps=1e-5)).named("act"), ("op", "act")),
        (lambda: ops.silu(ops.norm(X, eps=0.1).named("norm")), ("parameter", "norm")),
        (
            lambda: ops.silu((ops.norm(X, eps=1e-5) * 2.0).named("twice")).named("act"),
            ("extra-op", "twice"),
        ),
        (lambda: ops.silu(X).named("act"), ("missing-op", "act")),
    ],
)
def test_two_runs(wrong, place):
    right = ops.silu(ops.norm(X, eps=1e-5)).named("act")
    assert only(gg.compare(gg.run(wrong()), gg.run(right))) == place


def test_two_files(tmp_path):
    a, b = normal(8, 32), normal(8, 32, seed=1)
    for name, arrays in {
        "right": {"a_weight": a, "b_weight": b},
        "scaled": {"a_weight": a, "b_weight": 2 * b},
        "short": {"a_weight": a},
    }.items():
        gg.save(weights(**arrays), tmp_path / f"{name}.safetensors")
    scaled, short = (
        gg.compare(tmp_path / f"{name}.safetensors", tmp_path / "right.safetensors")
        for name in ("scaled", "short")
    )
    assert only(scaled) == ("weight-scale", "b.weight")
    assert scaled.tables["weights"].rows[0]["slope"] == 2
    assert only(short) == ("weight-missing", "b.weight")


def test_arrays():
    trace = gg.run(ops.sqr(ops.neg(X).named("a")).named("b"))
    assert gg.compare(trace, {"a": -VALUES, "b": VALUES**2}).ok
    assert only(gg.compare(trace, {"a": -VALUES, "b": VALUES})) == ("difference", "b")
    assert only(gg.compare(trace, VALUES[:3, :5])) == ("shape", "b")


def test_logs(tmp_path):
    def run(eps):
        return gg.run(ops.sqr(ops.norm(ops.neg(X).named("a"), eps=eps).named("b")).named("c"))

    (log := tmp_path / "right.log").write_text(gg.to_log(run(1e-5)))
    assert gg.compare(run(1e-5), log).ok
    assert only(gg.compare(run(0.1), log)) == ("difference", "b")
