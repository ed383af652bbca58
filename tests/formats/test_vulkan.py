"""The samples are of a product whose result was changed on purpose before the check saw it."""

import json
import re

import numpy as np
import pytest
from formats.building import layered_trace, loaded
from formats.pastes import MANGLED, WRAPPED, reading

import ggnb as gg
from ggnb._cli import main
from ggnb._widgets.details import describe
from ggnb._widgets.session import Session
from support import needs

AVERAGE, INVALID, ASKED = (
    needs.sample(f"vulkan-{form}.log").read_text()
    for form in ("average", "invalid", "output-tensor")
)
PASSING = AVERAGE[: AVERAGE.index("ERROR")]
LOADER = needs.sample("loader.b9222.log").read_text(encoding="utf-8")
TOOLS = [gg.check, gg.audit, gg.diagnose]


def corners(value):
    return value.trace.store.corners(value.tensor)


def test_the_node_its_sources_and_both_sides(tmp_path):
    trace = loaded(tmp_path, AVERAGE)
    node = trace["kqv-0"]
    assert (node.op, node.type, node.ne) == ("MUL_MAT", "f32", (64, 12, 2, 1))
    view, scores = (source.tensor for source in node.src)
    assert (view.op, view.type, view.ne) == ("VIEW", "f16", (16, 64, 2, 1))
    assert (view.nb, view.layout.offset, scores.op) == ((2, 64, 4096, 8192), 8192, "SOFT_MAX")
    result, correct = corners(node), corners(trace["kqv-0 (correct)"])
    where = [[0], [1], [*range(3, 12)], [*range(27, 37)]]
    assert [axis.tolist() for axis in result.indices] == where
    planted = np.outer(np.arange(3, 12) >= 8, np.arange(27, 37) >= 32)
    np.testing.assert_allclose((result.values - correct.values)[0, 0], planted, atol=0.011)
    assert "0.5000,  1.4000,  1.0900" in str(node)


def test_the_widget_opens_at_the_plane_that_was_printed(tmp_path):
    trace = loaded(tmp_path, AVERAGE)
    assert describe(Session(trace), trace["kqv-0"].index)["plane"]["fixed"] == (0, 1, 0, 0)


def test_an_invalid_value_names_the_sources(tmp_path):
    node = loaded(tmp_path, INVALID)["kqv-0"]
    assert [source.name for source in node.src] == ["cache_v_l0 (view)", "kq_soft_max-0"]
    found = corners(node)
    (at,) = np.argwhere(np.isnan(found.values))
    assert [axis[i] for axis, i in zip(found.indices, at, strict=True)] == [0, 1, 2, 20]


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        (AVERAGE, ["avg_err=0.0833333", "i0=32 i1=8 i2=1 i3=0: 0.498855", "-0.501145", "8192"]),
        (INVALID, ["i0=20 i1=2 i2=1 i3=0: nan on Vulkan, 0.352516", "nan for 0.35"]),
        (INVALID.replace("=nan", "=-nan(ind)").replace("0x7f", "0000"), ["-nan(ind) on Vulkan"]),
        (AVERAGE.replace(" ne0", " backend=10 ne0"), ["0.498855", "f16 ne=(16, 64, 2)"]),
        (LOADER + needs.sample("splits-1.b9222.log").read_text() + AVERAGE, ["0.498855"]),
        (ASKED + AVERAGE[len(PASSING) :], ["0.498855"]),
        (AVERAGE[AVERAGE.index("tensor=") :], ["first line is missing", "0.498855"]),
        (f"I get ERROR: avg_err=0.08 in MUL_MAT each time:\n{AVERAGE * 2}", ["0.498855"]),
    ],
    ids=[
        "average",
        "invalid",
        "windows",
        "2024",
        "after the rest",
        "asked for",
        "no heading",
        "twice",
    ],
)
def test_each_tool_quotes_the_failure_once(tmp_path, tool, text, quoted):
    trace = loaded(tmp_path, text)
    (finding,) = tool(trace).findings
    assert (finding.kind, finding.node, finding.op) == ("backend check", "kqv-0", "MUL_MAT")
    assert finding.index == trace["kqv-0"].index
    assert all(words in finding.message for words in ["Vulkan's own check", *quoted])


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("text", [PASSING, ASKED, PASSING + "Missing vk_check_results OP: TRI\n"])
def test_a_check_that_passes_is_neither_a_finding_nor_ok(tmp_path, tool, text):
    report = tool(loaded(tmp_path, text))
    assert report.verdict == "incomplete"
    assert "avg_err=2.60479e-09 at most, in kq_soft_max-0" in repr(report)


@pytest.mark.parametrize("tool", TOOLS)
def test_a_failure_ends_an_eval_callback_log(tmp_path, tool):
    log = gg.to_log(layered_trace(1))
    assert loaded(tmp_path, LOADER + PASSING + log).store.losses() == []
    trace = loaded(tmp_path, LOADER + log * 2 + INVALID)
    assert corners(trace["embd"])
    (finding,) = tool(tmp_path / "file").findings
    assert (finding.kind, finding.node, finding.evaluation) == ("backend check", "kqv-0", 1)


@pytest.mark.parametrize("way", MANGLED | WRAPPED)
@pytest.mark.parametrize("text", [AVERAGE, INVALID, ASKED, PASSING], ids=range(4))
def test_a_report_as_people_paste_it(tmp_path, text, way):
    trace, clean = loaded(tmp_path, (MANGLED | WRAPPED)[way](text)), loaded(tmp_path, text)
    assert reading(trace) == reading(clean)
    assert gg.check(trace).findings == gg.check(clean).findings


@pytest.mark.parametrize("text", [AVERAGE, INVALID], ids=range(2))
def test_a_cut_end_keeps_the_finding_and_invents_no_value(tmp_path, text):
    whole = corners(loaded(tmp_path, text)["kqv-0"])
    for size in range(text.index(" MUL_MAT") + 12, len(text), 17):
        trace = loaded(tmp_path, text[:size])
        (finding,) = gg.check(trace).findings
        assert finding.op == "MUL_MAT"
        if found := corners(trace[finding.index]):
            rows = found.values.shape[3]
            assert np.array_equal(found.values, whole.values[..., :rows], equal_nan=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_failure_is_saved_with_the_trace(tmp_path, tool):
    gg.save(trace := loaded(tmp_path, AVERAGE), tmp_path / "saved.ggtrace")
    assert [f.message for f in tool(tmp_path / "saved.ggtrace").findings] == [
        f.message for f in tool(trace).findings
    ]


def test_a_report_without_its_node_says_what_to_paste(tmp_path):
    with pytest.raises(gg.Error, match="Paste it from the line that starts with ERROR"):
        loaded(tmp_path, AVERAGE[AVERAGE.index("First error") :])


def test_an_absurd_shape_is_refused_with_its_line(tmp_path):
    with pytest.raises(gg.Error, match=r"line 4: .*2\^40"):
        loaded(tmp_path, re.sub("ne0=64", f"ne0={2**62}", AVERAGE))


def test_the_command_line(capsys):
    assert main(["audit", "--json", str(needs.sample("vulkan-invalid.log"))]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["node"] == "kqv-0"


@pytest.mark.parametrize("text", [AVERAGE, AVERAGE[AVERAGE.index("tensor=") :]], ids=range(2))
def test_a_log_that_ends_in_a_failure_is_never_ok(tmp_path, text):
    log = gg.to_log(layered_trace(1))
    sound, failed = loaded(tmp_path, log, "sound"), loaded(tmp_path, log + text, "failed")
    assert gg.compare(sound, sound).verdict == "ok"
    for report in (gg.check(failed), gg.compare(failed, sound), gg.diagnose(failed, None, sound)):
        assert [(f.kind, f.node) for f in report.findings] == [("backend check", "kqv-0")]
    for report in (gg.compare(sound, failed), gg.diagnose(sound, reference=failed)):
        assert report.verdict == "incomplete"
        assert "the reference failed its backend's own check" in str(report)
