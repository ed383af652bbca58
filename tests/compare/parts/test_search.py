"""The search, the fitting of numbers, and what is said of the result."""

import ast
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._diagnose import compare
from ggnb._diagnose.compare import fitting, hypotheses, search
from ggnb._diagnose.compare.hypotheses import Change, Hypothesis, Kind, on_operand
from support.segments import changes, normal, reference, verified

X = ops.tensor(normal(8, 8), name="x")
PACKAGE = Path(compare.__file__).parent


def test_a_graph_that_fits_has_no_miss():
    done = verified(ops.silu(X), reference(ops.silu(X)))
    assert (done.misses, [node.op for node in done.covered]) == ([], ["SILU"])


def test_two_changes_in_one_segment():
    heads, positions = ops.tensor(normal(6, 2, 16)), ops.tensor(np.arange(6), type="i32")
    right = ops.rope(heads, positions, mode="neox", freq_base=5e5)
    found = {change.setting for change in changes(ops.rope(heads, positions), right)}
    assert found == {("mode", "normal", "neox"), ("freq_base", 1e4, 5e5)}


def test_what_no_hypothesis_covers_is_unexplained_and_located():
    wrong = ops.silu(X).named("n")
    (finding,) = gg.compare(gg.run(wrong), reference(ops.roll(ops.silu(X), 1))).findings
    assert (finding.kind, finding.node) == ("unexplained", "n")


def test_a_new_hypothesis_needs_no_change_to_the_search(monkeypatch):
    def rolled(failure):
        for node in failure.suspects:
            yield Change(Kind.AXES, {node: on_operand(None, np.roll, 1, -1)}, "rolling it")

    known = [*hypotheses.hypotheses(), Hypothesis(999, rolled)]
    monkeypatch.setattr(search, "hypotheses", lambda: known)
    (change,) = changes(ops.silu(X), ops.roll(ops.silu(X), 1))
    assert change.text == "rolling it"


def test_every_file_of_hypotheses_is_found_and_none_is_imported_by_name():
    files = {path.stem for path in (PACKAGE / "hypotheses").glob("[a-z]*.py")}
    assert {h.propose.__module__.rpartition(".")[2] for h in hypotheses.hypotheses()} == files
    for path in PACKAGE.rglob("*.py"):
        assert not any(f"hypotheses.{name} " in path.read_text() for name in files), path


def test_no_threshold_is_bare():
    """Numbers up to 4 count axes, slots and the like. Any other has a name."""
    bare = []
    for path in PACKAGE.rglob("*.py"):
        definitions = (ast.FunctionDef, ast.ClassDef)
        for top in (n for n in ast.parse(path.read_text()).body if isinstance(n, definitions)):
            numbers = (n for part in top.body for n in ast.walk(part))
            for node in (n for n in numbers if isinstance(n, ast.Constant)):
                if isinstance(node.value, int | float) and node.value not in range(5):
                    bare.append(f"{path.name}:{node.lineno}: {node.value}")
    assert bare == []


@pytest.mark.parametrize(("start", "right"), [(1.0, 250.0), (1e-6, 1e-3), (0.0, -2.0)])
def test_least_squares(start, right):
    x = np.linspace(1, 2, 9) / abs(right)
    (value,) = fitting.least_squares(
        lambda at: np.arcsinh(at[0] * x) - np.arcsinh(right * x), [start]
    )
    assert value == pytest.approx(right, rel=1e-6)


def test_a_number_that_the_configuration_states_comes_first_and_a_root_is_no_coincidence():
    assert next(iter(fitting.simpler(498_700.0, 1e4, (), [64.0, 5e5]).items())) == (5e5, True)
    assert fitting.simpler(0.0883884, 1.0, (), [])[0.08838835] is True
    assert fitting.simpler(0.0883884, 1.0, (), [])[0.09] is False


def test_repeats_in_every_layer_are_one_finding_with_a_patch():
    def graph(eps):
        h = X
        for layer in range(3):
            h = ops.rms_norm(h * 0.01, eps=eps).named(f"norm-{layer}")
        return h

    trace = gg.run(graph(1e-6))
    (finding,) = gg.compare(trace, gg.run(graph(1e-5))).findings
    assert (finding.kind, finding.node) == ("parameter", "norm-0")
    assert finding.message.startswith("norm-0 (RMS_NORM), and 2 more layers: eps is 1e-6, but")
    assert finding.fix.count("{'eps': 1e-05}") == 3


def test_a_hypothesis_that_raises_is_dropped_and_reported(monkeypatch):
    known = [Hypothesis(0, lambda failure: 1 / "", about="nonsense"), *hypotheses.hypotheses()]
    monkeypatch.setattr(search, "hypotheses", lambda: known)
    report = gg.compare(gg.run(ops.silu(X)), reference(ops.relu(X)))
    assert [finding.kind for finding in report.findings] == ["op"]
    assert any("dropped nonsense" in note and "TypeError" in note for note in report.notes)


def test_a_change_that_only_helps_is_no_cause():
    right = ops.silu(X) * 3 + ops.roll(X, 1) * 0.01
    (finding,) = gg.compare(gg.run(ops.silu(X)), reference(right)).findings
    assert finding.kind == "unexplained"
    assert "Tried in vain" in finding.message
    assert "budget" not in finding.message


def test_a_search_that_runs_out_of_budget_says_so(monkeypatch):
    monkeypatch.setattr(search, "_MOST", 5)
    (finding,) = gg.compare(gg.run(ops.silu(X)), reference(ops.roll(X, 1))).findings
    assert "ran out of its budget" in finding.message


def test_a_miss_near_the_limit_is_unchecked():
    right = ops.silu(X) + ops.tensor(normal(8, 8, seed=1) * 1e-6)
    report = gg.compare(gg.run(ops.silu(X)), reference(right))
    assert report.verdict == "incomplete"
    assert "little more than rounding" in report.unchecked[0].reason


def test_accepting_the_only_finding_does_not_hide_that_little_was_checked():
    y = ops.silu(X).named("y")
    rest = ops.sum(ops.sqr(ops.sqr(X)))
    report = gg.compare(gg.run(gg.Graph(rest, y)), reference(ops.relu(X)), accept="op")
    assert (report.verdict, len(report.accepted)) == ("incomplete", 1)
