import gzip
import re
import subprocess
import textwrap

import numpy as np
import pytest
from formats.building import everything, layered_trace, loaded
from formats.pastes import MANGLED, by_line

import ggnb as gg
from ggnb._formats.dumps import lines
from support import models, needs, rounding

TRACE = layered_trace(2)
LOG = gg.to_log(TRACE)
STDERR = "llama_model_loader: - kv 5: scores arr[f32,3] = [0.000000, 0.000000]\n[12:00:01] busy\n"


def corners(value):
    return value.trace.store.corners(value.tensor)


def sample(name):
    return gg.load(needs.sample(name))


def stamped(stamp):
    """llama.cpp's logger stamps each call, and prints every value and comma by its own."""
    in_rows = re.compile(r"(?<=\[)(?= )|(?<=\.\d{4})(?=,|  \])|(?<=, )(?= )")
    return by_line(lambda line: stamp + (line if "=" in line else in_rows.sub(stamp, line)))


IN_ANY_TEXT = ["crlf", "crcrlf", "bom", "powershell", "gzip", "quoted", "stripped"]
IN_ANY_TEXT += ["no-break spaces", "no last newline"]
SAVED = {
    **{way: MANGLED[way] for way in (*IN_ANY_TEXT, "spaces collapsed", "docker")},
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "fenced": lambda text: f"It fails [sometimes]:\n```\n{text}```\nThe sum = 5.000000 is odd.\n",
    "fenced tightly": MANGLED["fenced tightly"],
    "tabs": lambda text: text.replace("    ", "\t"),
    "stderr between": by_line(lambda line: STDERR + line),
    "latin-1 stderr": lambda text: b"caf\xe9\n" + text.encode(),
    "syslog": by_line(lambda line: f"[2026-01-02 03:04:05] llama[77]: {line}"),
    "timestamps": stamped("0.01.050.581 E "),
    "levels": stamped("E "),
    "colours": stamped("\x1b[0m\x1b[34m0.01.050.581\x1b[0m \x1b[31mE "),
    "colours pasted": stamped("[0m[34m0.01.050.581[0m [31mE "),
    "wrapped": by_line(lambda line: re.sub("(.{80})(?=.)", "\\1\n", line)),
    "wrapped at words": by_line(lambda line: textwrap.fill(line, 72) + "\n"),
}
IN_ANY_TEXT += ["gzipped utf-16", "fenced"]


def test_a_log_gives_back_the_graph_and_the_corners(tmp_path):
    trace = loaded(tmp_path, LOG)
    assert gg.to_log(trace) == LOG
    for ours, real in zip(trace, list(TRACE)[: len(TRACE.graph.nodes)], strict=False):
        assert (ours.name, ours.op, ours.type, ours.ne) == (real.name, real.op, real.type, real.ne)
        assert [s.index if s.op != "NONE" else s.name for s in ours.src] == [
            s.index if s.op != "NONE" else s.name for s in real.src
        ]
        known = corners(ours)
        full = real.numpy().reshape(real.ne[::-1])
        # Values are printed to four places and read back in f32, and sums are printed to six.
        shown = full[np.ix_(*known.indices)]
        np.testing.assert_allclose(known.values, shown, rounding.F32, atol=1e-4 / 2)
        assert abs(known.sum - real.stats.sum) <= 1e-6 / 2 + rounding.sum_limit(full.ravel())
        assert known.sum_is_whole
        assert ours.tensor.opaque


def test_corners_never_pose_as_complete(tmp_path):
    value = loaded(tmp_path, LOG)["embd"]
    assert not value.complete
    assert str(value).splitlines()[1].startswith("corners only")
    for use in (value.numpy, lambda: value.stats, lambda: value[0, 0]):
        with pytest.raises(gg.Error, match="a log prints only corners and sums"):
            use()


@pytest.mark.parametrize("way", SAVED)
def test_a_log_as_people_save_it(tmp_path, way):
    trace = loaded(tmp_path, SAVED[way](LOG))
    assert trace.about.notes == ()
    assert everything(trace) == everything(loaded(tmp_path, LOG))


@pytest.mark.parametrize("way", IN_ANY_TEXT)
@pytest.mark.parametrize("name", ["gradients.dot", "gradients.graph-print.txt", "ollama-debug.txt"])
def test_other_dumps_as_people_save_them(tmp_path, name, way):
    text = needs.sample(name).read_text(encoding="utf-8")
    trace, clean = loaded(tmp_path, SAVED[way](text)), loaded(tmp_path, text)
    assert (everything(trace), trace.about.notes) == (everything(clean), clean.about.notes)


def test_a_message_in_the_middle_of_a_row(tmp_path):
    clean, start = everything(loaded(tmp_path, LOG)), LOG.index("[   ")
    for at in range(start, LOG.index("\n", start)):
        trace = loaded(tmp_path, LOG[:at] + "init: time = 1.50 ms\nmore\n" + LOG[at:])
        assert everything(trace) == clean, at


def test_a_cut_anywhere_keeps_what_came_before_and_says_so(tmp_path):
    clean = loaded(tmp_path, LOG)
    second, third = [found.start() for found in re.finditer("common_debug", LOG)][1:3]
    for size in range(second + len("common_debug_cb_eval:"), third - 1, 3):
        trace = loaded(tmp_path, LOG[:size])
        assert str(trace[0]) == str(clean[0])
        assert re.search(r"Line \d+: .*cut off", repr(trace)), size
        if known := trace[1].op != "NONE" and corners(trace[1]):
            assert known.sum is None
            assert np.array_equal(known.values, corners(clean[1]).values)


def test_a_nan_just_before_a_cut_is_still_found(tmp_path):
    start = LOG[: LOG.index("...,", LOG.index("],\n"))]
    report = gg.check(loaded(tmp_path, re.sub(r"-?\d+\.\d{4}", "nan", start, count=1)))
    assert [finding.node for finding in report.findings] == ["embd"]


def test_a_cut_off_gzip(tmp_path):
    trace = loaded(tmp_path, gzip.compress((LOG * 9).encode(), 0)[:30000])
    assert "the gzip stream is cut off" in repr(trace)
    assert everything(trace) == everything(loaded(tmp_path, LOG))


@pytest.mark.parametrize(
    ("damage", "note"),
    [
        (lambda row: "", "its rows do not fit its shape"),
        (lambda row: row * 2, "its rows do not fit its shape"),
        (lambda row: re.sub(r"(?<=\d)\.", ",", row), "line 5 is no row of numbers"),
        (lambda row: re.sub(r"\S+\d,", "", row, count=1), "line 5 has 5 values, not 6"),
    ],
)
def test_a_damaged_row_costs_only_its_tensors_corners(tmp_path, damage, note):
    rows = LOG.splitlines(keepends=True)
    trace = loaded(tmp_path, "".join([*rows[:4], damage(rows[4]), *rows[5:]]))
    assert trace.about.notes == (f"Line 1: embd has no values: {note}.",)
    assert corners(trace[0]).values.size == 0
    assert corners(trace[0]).sum == corners(loaded(tmp_path, LOG)[0]).sum
    assert corners(trace[1]).values.size == 36


def test_headers_and_sums_alone(tmp_path):
    trace = loaded(tmp_path, by_line(lambda line: line * ("=" in line))(LOG))
    assert trace.about.notes == ()
    assert corners(trace[-1]).sum == corners(loaded(tmp_path, LOG)[-1]).sum


@pytest.mark.parametrize("edge", [1, 5, 100])
def test_another_edge_count(tmp_path, edge):
    text = gg.to_log(TRACE, edge=edge, precision=6)
    assert gg.to_log(loaded(tmp_path, text), edge=edge, precision=6) == text


def test_each_evaluation_is_a_trace(tmp_path):
    broken = re.sub(r"sum = .*", "sum = -nan(ind)", LOG)
    first = loaded(tmp_path, LOG + LOG + broken)
    assert "evaluation 0 of 3" in repr(first)
    assert "Evaluation 2 has a NaN, in embd at line" in repr(first)
    assert gg.to_log(first) == LOG
    assert np.isnan(corners(gg.load(tmp_path / "file", evaluation=-1)[0]).sum)


def test_a_warm_up_is_passed_over(tmp_path):
    message = "W common_init_from_params: warming up the model with an empty run\n"
    warm_up = gg.to_log(layered_trace(2, tokens=2))
    trace = loaded(tmp_path, message + warm_up + LOG)
    assert (trace.evaluation, gg.to_log(trace)) == (1, LOG)
    assert gg.load(tmp_path / "file", evaluation=0).warmup


def test_the_first_generation_printed_wrong_values(tmp_path):
    tensor = (
        "ggml_debug: n{0} = (f32) SQR(x{{3, 1, 1, 1}}, }}) = {{3, 1, 1, 1}}\n"
        "[\n[\n[ 0.2500, 4.2500, 8.2500],\n],\n]\nsum = 12.750000\n"
    )
    trace = loaded(tmp_path, tensor.format(0) + tensor.format(1))
    assert "before 10 May 2024" in str(trace["n1"])
    assert corners(trace["n1"]) is None


def test_the_pytorch_side(tmp_path):
    trace = loaded(
        tmp_path,
        """\
ggml_debug: model.layers.0_out = (f32)  ... = {torch.Size([2, 2, 3, 4])}
     [
      [
       [      1.0000,       2.0000,       3.0000, ...,       4.0000,       5.0000,       6.0000]
       [      7.0000,       8.0000,          nan, ...,      10.0000,      11.0000,      12.0000]
      ],
     ]
     sum = nan

ggml_debug: short = (f32)  ... = {torch.Size([1, 1, 4])}
     [
      [
       [      1.0000,       2.0000,       3.0000, ...,       2.0000,       3.0000,       4.0000]
      ],
     ]
     sum = 10.000000
""",
    )
    assert trace.about.notes == ()
    assert trace[0].ne == (12, 2, 2, 1)
    indices = [axis.tolist() for axis in corners(trace[0]).indices]
    assert indices == [[0], [0], [0, 1], [0, 1, 2, 9, 10, 11]]
    assert corners(trace["short"]).values.ravel().tolist() == [1, 2, 3, 4]


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(gg.Error, match=r"line 524\d+: past the limit of 524288 lines"):
        loaded(tmp_path, gzip.compress(LOG.encode() + b"\n" * 10**6))
    with pytest.raises(gg.Error, match="no format that ggnb reads"):
        loaded(tmp_path, gzip.compress(bytes(10**6)) * 10**4)
    with pytest.raises(gg.Error, match=r"line 1: .*past the limit of 2\^40 elements"):
        loaded(tmp_path, LOG.replace("{32, 8,", "{9999999999, 9999999999,"))
    monkeypatch.setattr(lines, "MAX_TENSORS", 3)
    with pytest.raises(gg.Error, match="past the limit of 3 tensors"):
        loaded(tmp_path, LOG)


def test_the_samples_of_three_generations_agree():
    new = sample("smollm2-q8_0.b9222.log.gz")
    assert (len(new.graph.nodes), new.about.notes) == (937, ())
    with gzip.open(needs.sample("smollm2-q8_0.b9222.log.gz"), "rt") as file:
        assert gg.to_log(new) + "\n" == file.read()
    old, coloured = sample("smollm2-q8_0.b6191.log"), sample("smollm2-q8_0.b7880-colour.log")
    assert old.about.notes == coloured.about.notes == ()
    for index in range(4):
        assert str(coloured[index]) == str(new[index])
        assert np.array_equal(corners(old[index]).values, corners(new[index]).values)
    assert corners(old[0]).sum_is_whole is False


def test_an_old_prefix_with_whole_sums(tmp_path):
    trace = loaded(tmp_path, LOG.replace("common_debug_cb_eval", "ggml_debug"))
    assert corners(trace[0]).sum_is_whole is True


def test_a_log_of_two_backends_sees_through_backend_copies():
    trace = sample("two-backends.log")
    assert trace.about.notes == ()
    assert [source.index for source in trace["node_5"].src] == [2, 4]
    assert (trace["node_4"].src[0].index, trace[3].name) == (3, " (view)")
    assert trace[9].ne == (0, 1, 1, 1)


def test_ollamas_sample_is_read():
    trace = sample("ollama-debug.txt")
    assert [source.name for source in trace["sum"].src] == ["a", "b"]
    text = gg.to_log(trace, style="ollama", names=["sum", "cube"])
    assert needs.sample("ollama-debug.txt").read_text().endswith(text)


def test_ollamas_wrong_order_of_axes_is_not_believed(tmp_path):
    trace = loaded(tmp_path, ">>> a NONE (i32): [3 2 1 1]\n    [[0, 1], \n [2, 3], \n [4, 5]]\n")
    assert trace.about.notes == (
        "Line 1: a has no values: its rows are cut off, or do not fit its shape.",
    )


@pytest.mark.parametrize(
    ("model", "flags"),
    [("Q8_0", []), ("Q4_0", ["-fa", "off", "-p", "One two three four five six seven eight"])],
)
def test_a_recording_prints_what_llama_eval_callback_prints(tmp_path, model, flags):
    command = [needs.llama_program("llama-eval-callback"), "-m", str(models.smollm2_gguf(model))]
    command += ["-c", "256", "-t", "1", "-p", models.PROMPT, *flags]
    ours = (gg.to_log(gg.record(command, out=tmp_path / "run.ggtrace")) + "\n").splitlines(True)
    # The program exits without waiting for its logger. On a busy machine, that loses the end of
    # its log and may garble the lines before it.
    for _ in range(5):
        done = subprocess.run(command, check=True, capture_output=True, errors="replace")
        theirs = done.stdout.splitlines(True)
        if theirs == ours:
            return
        if len(theirs) > 5000:
            break
    assert len(ours) > len(theirs) > 5000
    assert ours[: len(theirs) - 2000] == theirs[:-2000]


def test_a_lookup_that_has_lost_a_source_leaves_the_views_working(tmp_path):
    log = gg.to_log(layered_trace(1), names="embd")
    damaged = log.replace("inp_tokens{8, 1, 1, 1}", "").replace(" embd ", " other ")
    trace = loaded(tmp_path, log + damaged)
    assert [source and source.name for source in trace["other"].tensor.src][1:] == [None]
    with pytest.raises(gg.Error):
        trace.predictions()
