"""What a Report's display says of errors, and where its rows lead."""

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._widgets.session import Session
from support import recordings, small_runs
from support.asking import ask, numbers


@pytest.fixture(scope="module", params=["runs", "torch"])
def comparison(request, tmp_path_factory):
    if request.param == "runs":
        return gg.compare(recordings.tiny("llama-dense"), recordings.tiny("llama-dense", False))
    return small_runs.compared(small_runs.recorded(tmp_path_factory.mktemp("run"), "-p", "A b c"))


def test_only_equal_tensors_are_labelled_0(comparison):
    session = Session(comparison)
    labels, differing = numbers(session, "error"), set()
    for index in range(len(session.trace.graph.nodes)):
        if difference := session.field(index, "difference"):
            stats = difference.stats()
            is_equal = stats.zero == stats.count
            assert (ask(session, "describe", index=index)["error"] == 0) == is_equal
            assert is_equal or labels[index] != 0
            differing |= set() if is_equal else {index}
    assert differing
    for table in ask(session, "view")["state"]["report"]["tables"]:
        if "node" in table["columns"] and "nmse" in table["columns"]:
            column = table["columns"].index("nmse")
            rows = zip(table["rows"], table["indices"], strict=True)
            assert all(row[column] != "0" for row, index in rows if index in differing)


def opens_each_rows_tensor(report):
    session, seen = Session(report), 0
    for table in ask(session, "view")["state"]["report"]["tables"]:
        for row, index, evaluation in zip(
            *map(table.get, ("rows", "indices", "evaluations")), strict=True
        ):
            if index is not None:
                session.open_evaluation(len(session.recording) - 1 - (evaluation or 0))
                ask(session, "row", index=index, evaluation=evaluation)
                assert session.source.evaluation == evaluation
                assert session.trace[session.selected].name in row
                seen += 1
    return seen


def test_a_comparisons_rows_open_their_own_evaluation(comparison):
    assert opens_each_rows_tensor(comparison)


@pytest.mark.parametrize("tool", [gg.check, gg.audit])
def test_rows_open_their_own_evaluation(tool):
    assert opens_each_rows_tensor(tool(recordings.tiny("qwen2-dense")))


def test_the_spread_is_counted_in_one_evaluation():
    graph = gg.Graph(ops.sqr(ops.neg(ops.log(ops.input("x", ne=(2,))))))
    traces = [gg.run(graph, {"x": np.array([-1.0, 1.0])}) for _ in range(3)]
    (finding,) = gg.check(traces).findings
    assert "spreads to 2 nodes, the output included" in finding.message


def test_a_profile_is_coloured_by_time_and_has_no_verdict_on_faults():
    state = ask(Session(gg.profile(recordings.tiny("llama-dense"))), "view")["state"]
    assert (state["colour"], state["report"]["judges"]) == ("time", False)
    assert state["report"]["tables"][0]["numeric"][:3] == [False, True, True]
