"""No test here depends on how long anything took: times are put in, or only summed."""

import json

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._cli import main
from ggnb._core import Store
from support import mock_gpu, models


def zeros(*shape, type="f32"):
    return ops.tensor(np.zeros(shape), type=type)


def timed(graph, **milliseconds):
    """A trace in which each node took as long as its op is given."""
    trace = gg.run(graph)
    seconds = {n: milliseconds[n.op] / 1e3 for n in trace.graph.nodes if n.op in milliseconds}
    buffers = {n: trace.store.buffer(n) for n in trace.graph.nodes if not n.alias}
    return gg.Trace(trace.graph, Store(buffers, seconds), title="run")


def block():
    x = zeros(10, 64)
    for layer in range(2):
        x = ops.silu(ops.mul_mat(zeros(64, 64, type="q8_0"), x).named(f"up-{layer}"))
        x.named(f"out-{layer}")
    return x


def rows(report, table):
    return {row[table]: row for row in report.tables[table].rows}


def test_time_flops_and_bytes():
    report = gg.profile(timed(block(), MUL_MAT=2, SILU=0.5))
    assert report.ok
    product, activation = report.tables["op"].rows
    assert (product["op"], product["nodes"], activation["op"]) == ("MUL_MAT", 2, "SILU")
    assert (product["ms"], product["%"]) == pytest.approx((4, 80))
    assert product["GFLOP/s"] == pytest.approx(2 * 64 * 64 * 10 / 2e-3 / 1e9)
    assert product["GB/s"] == pytest.approx((64 * 2 * 34 + 2 * 640 * 4) / 2e-3 / 1e9)
    assert [rows(report, "layer")[n]["ms"] for n in (0, 1)] == pytest.approx([2.5, 2.5])
    assert rows(report, "source")["block"]["nodes"] == 4
    assert rows(report, "node")["up-* (MUL_MAT)"]["nodes"] == 2


def test_only_what_a_node_reads_is_counted():
    mask = np.where(np.arange(100) < 25, 0, -np.inf)[None]
    cache = zeros(2, 100, 32, type="f16")
    nodes = {
        ops.flash_attn_ext(zeros(4, 1, 32), cache, cache, ops.tensor(mask, type="f16"), scale=1): (
            2 * 64 * 4 * 25,
            2 * 512 + 2 * 2 * 25 * 64 + 200,
        ),
        ops.get_rows(zeros(1000, 32, type="f16"), ops.tensor([7, 9])): (0, 128 + 8 + 256),
        ops.set_rows(zeros(1000, 32, type="f16"), zeros(2, 32), ops.tensor([7, 9])): (0, 392),
        ops.mul_mat_id(zeros(8, 4, 32), zeros(3, 1, 32), ops.tensor([[5], [5], [2]])): (
            2 * 32 * 12,
            2 * 512 + 384 + 12 + 48,
        ),
    }
    for node, (flops, size) in nodes.items():
        (row,) = gg.profile(timed(node, **{node.op: 1e-6})).tables["op"].rows
        assert (row["GFLOP/s"] or 0, row["GB/s"]) == pytest.approx((flops, size)), node


def test_the_largest_difference_comes_first():
    slow, fast = timed(block(), MUL_MAT=9, SILU=1), timed(block(), MUL_MAT=10, SILU=4)
    report = gg.profile(slow, fast)
    first, second = report.tables["difference"].rows
    assert (first["node"], second["node"]) == ("out-* (SILU)", "up-* (MUL_MAT)")
    assert (first["difference ms"], first["ratio"]) == pytest.approx((-6, 0.25))
    assert [row["op"] for row in report.tables["op"].rows] == ["SILU", "MUL_MAT"]


def test_times_stay_out_of_the_text_that_a_notebook_keeps():
    reports = [gg.profile(timed(block(), MUL_MAT=n, SILU=2)) for n in (1, 3)]
    assert repr(reports[0]) == repr(reports[1])
    assert "MUL_MAT      2  6.0" in str(reports[1])


def test_a_run_without_times_is_incomplete(tmp_path):
    report = gg.profile(timed(block()))
    assert (report.verdict, len(report.unchecked)) == ("incomplete", 4)
    assert gg.profile(timed(block(), MUL_MAT=1, SILU=1), timed(block())).verdict == "incomplete"
    with pytest.raises(gg.Error, match="no node of run has a time"):
        gg.save(report, tmp_path / "run.json")
    assert not list(tmp_path.iterdir())


def test_the_timeline_replaces_only_its_own_kind(tmp_path):
    trace, path = timed(block(), MUL_MAT=2, SILU=0.5), tmp_path / "run.json"
    gg.save(gg.profile(trace, trace), path)
    gg.save(trace, path)
    slices = [e for e in json.loads(path.read_text())["traceEvents"] if "cat" in e]
    assert [(e["name"], e["ph"], e["ts"], e["dur"]) for e in slices[:3]] == [
        ("up-0", "X", 0, 2000),
        ("out-0", "X", 2000, 500),
        ("up-1", "X", 2500, 2000),
    ]
    path.write_text('{"hidden_size": 576}')
    with pytest.raises(gg.Error, match="another kind"):
        gg.save(trace, path)


def test_a_real_run_on_two_backends(tmp_path, capsys):
    command = mock_gpu.command(models.tiny_models("llama-dense")["llama-dense"])
    run = gg.record(command, out=tmp_path / "run.ggtrace", fused=True)
    report = gg.profile(run)
    assert (report.ok, report.unchecked) == (True, [])
    (total,) = report.tables["total"].rows
    for table in ("op", "layer", "source", "backend", "node"):
        assert sum(row["ms"] for row in report.tables[table].rows) == pytest.approx(total["ms"])
    assert total["undisturbed ms"] > 0
    assert total["stepping adds %"] > -100
    assert {"CPU", "CUDA0"} <= rows(report, "backend").keys()
    assert any("build_ffn" in source for source in rows(report, "source"))
    assert ("CUDA0", "CUDA1") in [(row["from"], row["to"]) for row in report.tables["copies"].rows]

    out = tmp_path / "run.json"
    assert main(["profile", str(run.path), str(run.path), "--json", "-o", str(out)]) == 0
    assert json.loads(capsys.readouterr().out)["tables"]["difference"][0]["difference ms"] == 0
    names = {
        e["args"]["name"] for e in json.loads(out.read_text())["traceEvents"] if e["ph"] == "M"
    }
    assert names >= {"run.ggtrace", "CPU", "CUDA0", "copies"}
    assert main(["profile", str(run.path), "--evaluation", "1"]) == 0
    assert "Time by op" in capsys.readouterr().out
