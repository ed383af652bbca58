"""The kinds of finding, and how findings are grouped, ordered and combined."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._diagnose.findings import Fault, Ledger, combined
from ggnb._diagnose.kinds import AuditKind, CheckKind, CompareKind

# Programs depend on these. Add to them, but rename none.
PINNED = {
    CheckKind: "bad block, bad weight, bad input, NaN under the mask, fully masked row, "
    "index out of range, f16 overflow, q8_1 overflow, overflow, undefined result, not finite, "
    "crash, changed cell, empty cell, misplaced write, other sequence, future token, "
    "missing context, repeated token, wrong shift, wrong restore, wrong state, "
    "inconsistent values, stale cache, wrong output row, other branch, wrong position, wrong copy, "
    "illegal view, bad file",
    AuditKind: "wrong result, scaled result, wrong elements, strides ignored, offset ignored, "
    "low precision, fused kernel, terms dropped, terms added, wrong index, operand ignored, "
    "wrong parameter, wrong op, not written, unexplained NaN, race, overwritten, overlap, "
    "backend check",
    CompareKind: "input, hyperparameter, weight, weight-scale, weight-offset, weight-order, "
    "weight-swap, weight-missing, parameter, op, mask, rope-factors, operands, broadcast, axes, "
    "extra-op, missing-op, missing-scale, missing-bias, structure, shape, difference, unexplained, "
    "chat-template, lora-scale, cache-type, router",
}


@pytest.mark.parametrize("kinds", PINNED)
def test_the_kinds_keep_their_spellings(kinds):
    assert {kind.value for kind in kinds} == set(PINNED[kinds].split(", "))


def layered(evaluation=None):
    x = ops.tensor([1.0, 2.0], name="x")
    for layer in range(3):
        x = (x * ops.tensor([2.0, 3.0], name=f"blk.{layer}.gain")).named(f"out-{layer}")
    trace = gg.run(x)
    trace.evaluation = evaluation
    return trace


def fault(trace, name, **options):
    return Fault(trace, CheckKind.OVERFLOW, [trace[name].tensor], "Too large.", **options)


@pytest.mark.parametrize("numbers", [(0, 1, 2), (None, None, None)])
def test_like_faults_are_one_finding_that_counts_its_repeats(numbers):
    ledger, traces = Ledger("test"), [layered(number) for number in numbers]
    firsts = {ledger.add("same", fault(t, f"out-{n}")) for t in traces for n in range(3)}
    (finding,) = ledger.report().findings
    assert len(firsts) == 1
    assert (finding.node, finding.evaluation) == ("out-0", numbers[0])
    assert finding.message == "Too large. So too in 2 more layers and 2 later evaluations."
    assert type(finding.kind) is str


def test_findings_come_as_they_take_effect_unless_they_are_ranked():
    early, late = layered(0), layered(1)
    places = [(late, "out-0"), (early, "out-2"), (early, "blk.2.gain"), (early, "out-1")]
    timed, ranked = Ledger("test"), Ledger("test")
    for rank, (trace, name) in enumerate(places):
        timed.add(rank, fault(trace, name))
        ranked.add(rank, fault(trace, name, rank=(rank,)))
    timed.add("key", Fault(late, CompareKind.HYPERPARAMETER, [], "Wrong.", key="eps"))
    order = ["eps", "out-1", "blk.2.gain", "out-2", "out-0"]
    assert [finding.node for finding in timed.report().findings] == order
    assert [finding.node for finding in ranked.report().findings] == [name for _, name in places]


def test_views_alone_are_not_enough_for_ok():
    ledger = Ledger("test")
    ledger.trivial = 3
    assert (ledger.report().checked, ledger.report().ok) == (0, False)
    ledger.checked = 1
    assert (ledger.report().checked, ledger.report().ok) == (4, True)


def test_check_lists_what_broke_the_run_then_unused_weights_then_risks():
    unused = ops.tensor([np.nan], name="unused")
    unused.flags |= {"weight"}
    large = ops.tensor(np.full(32, 7e4))
    risk = ops.mul_mat(ops.tensor(np.full(32, 1e-3), type="f16"), large).named("risk")
    broken = ops.sqrt(ops.neg(risk)).named("broken")
    findings = gg.check(gg.run(gg.Graph(unused, broken))).findings
    assert [finding.node for finding in findings] == ["broken", "unused", "risk"]


def test_a_fault_is_one_finding_though_its_index_shifts():
    def run(extra):
        x = ops.tensor([1.0, 4.0])
        for _ in range(extra):
            x = ops.cont(x)
        y = ops.sqrt(x).named("y")
        return gg.run(y, patch={"y": np.array([1.0, np.nan])})

    for tool in (gg.check, gg.audit):
        (finding,) = tool([run(1), run(2)]).findings
        assert "1 later evaluation" in finding.message


def test_two_findings_on_one_node_both_stay_when_reports_are_combined():
    y = ops.sqrt(ops.tensor([1.0, 4.0])).named("y")
    trace = gg.run(y, patch={"y": np.array([1.0, np.nan])})
    reports = {"check": gg.check(trace), "audit": gg.audit(trace), "again": gg.audit(trace)}
    findings = combined("diagnosis", reports).findings
    assert [(f.node, f.kind) for f in findings] == [("y", "not finite"), ("y", "unexplained NaN")]


def test_a_diagnosis_without_findings_still_has_a_trace_to_show():
    trace = gg.run(ops.sqrt(ops.tensor([1.0, 4.0])))
    assert gg.diagnose(trace).about.trace is trace
