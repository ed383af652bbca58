"""`gg.reduce` and the C++ reproducer, for faults that are planted in real ggml."""

import dataclasses

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._cli import main
from ggnb._formats.kinds import Kind, kind_of
from support import models, recordings, replays
from support.replays import built, library, normal, on_ggml, plant, status


def reduced(graph, fault, monkeypatch):
    """The fault's first finding, and the small trace."""
    plant(monkeypatch, fault)
    finding = gg.audit(on_ggml(graph)).findings[0]
    small = gg.reduce(finding, library=library())
    found = gg.audit(small).findings[0]
    assert found.op == finding.op
    assert found.kind == finding.kind or finding.kind in ("wrong result", "wrong elements", "race")
    return finding, small


def working(trace):
    return [node for node in trace.graph.nodes if not node.alias]


def assert_reproduces(small, fault, folder):
    gg.save(small, folder / "bug.cpp")
    program = built(folder / "bug.cpp")
    assert (status(program, replays.fault(fault)), status(program)) == (1, 0)


def causal(cells, tokens):
    hidden = np.arange(cells) > np.arange(tokens)[:, None] + 3
    return ops.tensor(np.where(hidden, -np.inf, 0), type="f16", name="mask")


def weights():
    return ops.soft_max(normal(64, 5, 4), causal(64, 5), scale=0.3)


def shift():
    cache = normal(64, 40, type="f16", name="cache")
    keys = ops.view(cache, (16, 2, 40), nb=(32, 128))
    turned = ops.rope(keys, ops.tensor(np.arange(40) * 3))
    return dataclasses.replace(turned, layout=keys.layout, over=cache)


def attention():
    k, v = (normal(64, 32, 2, type="f16", name=name) for name in "kv")
    return ops.flash_attn_ext(normal(64, 5, 4), k, v, scale=0.125)


def experts():
    ids = ops.tensor([[1, 6], [7, 0], [3, 1]])
    return ops.mul_mat_id(normal(256, 40, 8, type="q8_0"), normal(256, 1, 3), ids)


@pytest.mark.parametrize(
    ("fault", "case"), [("tail", "test_mul_mat(GGML_TYPE_Q8_0"), ("heads", "test_flash_attn_ext(")]
)
def test_from_a_recording_to_a_program_that_fails_only_with_the_fault(
    fault, case, monkeypatch, tmp_path, capsys, exhaustive
):
    command = recordings.completion_command(models.small_llama("Q8_0"), flags=("-fa", "on"))
    run = gg.record(command, out=tmp_path / "run.ggtrace", env=replays.fault(fault)).path
    source = tmp_path / "bug.cpp"
    arguments = ["reduce", str(run), "--library", str(library()), "-o", str(source)]
    assert main(arguments) == 2
    assert "does not show" in capsys.readouterr().err
    assert not source.exists()

    plant(monkeypatch, fault)
    assert main(arguments) == 0
    assert source.stat().st_size < 10_000
    assert case in source.read_text()
    program = built(source)
    assert (status(program, replays.fault(fault)), status(program)) == (1, 0)
    assert status(program, {}, "TPU0") == 2
    for release in ("1.0", "b6191") if exhaustive or fault == "heads" else ():
        assert status(built(source, release)) == 0


def test_the_tail_needs_one_row_of_four_blocks(monkeypatch):
    product = ops.mul_mat(normal(1600, 300, type="q8_0"), normal(1600, 5))
    (node,) = working(reduced(product, "tail", monkeypatch)[1])
    assert (node.src[0].type, node.src[0].ne[0]) == ("q8_0", 128)
    assert node.layout.size <= 16


def test_heads_keep_their_groups_and_lose_their_caches_strides(monkeypatch):
    caches = (normal(192, 512, type="f16", name=name) for name in "kv")
    k, v = (ops.permute(ops.view(x, (64, 3, 256), nb=(128, 384)), 0, 2, 1, 3) for x in caches)
    q = ops.permute(normal(64, 9, 5), 0, 2, 1, 3)
    mixed = ops.flash_attn_ext(q, k, v, causal(256, 5), scale=0.125)
    (node,) = reduced(mixed, "heads", monkeypatch)[1].graph.nodes
    assert [source.ne[2] for source in node.src[:3]] == [4, 2, 2]


def test_a_rope_in_place_keeps_its_strides_and_its_aliasing(monkeypatch, tmp_path):
    _, small = reduced(shift(), "strides", monkeypatch)
    (node,) = working(small)
    assert node.over
    assert not node.layout.contiguous
    assert node.capacity < 200
    assert_reproduces(small, "strides", tmp_path)


def test_an_index_stays_as_large_as_the_fault_needs(monkeypatch):
    rows = ops.get_rows(normal(64, 3000, type="q8_0"), ops.tensor([5, 1200, 77, 2999]))
    _, small = reduced(rows, "byte", monkeypatch)
    assert small[-1].src[0].ne[1] < 300
    assert small[-1].src[1].numpy().max() >= 256


def assert_reduces(fault, make, kept, monkeypatch, folder):
    _, small = reduced(make(), fault, monkeypatch)
    assert [node.op for node in working(small)] == kept
    assert sum(leaf.capacity for leaf in small.graph.leaves) < 4000
    assert_reproduces(small, fault, folder)


@pytest.mark.parametrize(
    ("fault", "make", "kept"),
    [
        ("abort", weights, ["SOFT_MAX"]),
        ("race", replays.block, ["MUL_MAT"]),
        ("fused", replays.block, ["RMS_NORM", "MUL"]),
    ],
)
def test_a_crash_a_race_and_a_fused_kernel(fault, make, kept, monkeypatch, tmp_path):
    assert_reduces(fault, make, kept, monkeypatch, tmp_path)


def test_other_faults(monkeypatch, tmp_path, exhaustive):
    cases = [
        ("tail", experts, ["MUL_MAT_ID"]),
        ("mask", weights, ["SOFT_MAX"]),
        ("segfault", weights, ["SOFT_MAX"]),
        ("offset", lambda: ops.cast(ops.view(normal(900), 30, offset=440), "f16"), ["CPY"]),
        ("epsilon", replays.block, ["RMS_NORM"]),
        ("factor", attention, ["FLASH_ATTN_EXT"]),
        ("fused abort", replays.block, ["RMS_NORM", "MUL"]),
        ("stray", replays.block, ["RMS_NORM", "MUL", "MUL_MAT", "SWIGLU", "ADD"]),
    ]
    for case in cases if exhaustive else cases[:1]:
        assert_reduces(*case, monkeypatch, tmp_path)


def test_a_finding_is_cut_to_size_without_a_build(monkeypatch, tmp_path):
    plant(monkeypatch, "tail")
    trace = on_ggml(ops.mul_mat(normal(320, 300, type="q8_0"), normal(320, 9)))
    with pytest.raises(gg.Error, match="Reduce it first"):
        gg.save(trace, tmp_path / "bug.cpp")
    assert_reproduces(gg.audit(trace).findings[0], "tail", tmp_path)


def test_a_large_case_repeats_its_inputs_and_samples_its_results(tmp_path):
    x = ops.tensor(np.resize([1.0, -2, 0.5], (64, 4096)))
    gg.save(ops.rms_norm(x, eps=1e-6), tmp_path / "bug.cpp")
    assert (tmp_path / "bug.cpp").stat().st_size < 15_000
    program = built(tmp_path / "bug.cpp")
    assert (status(program, replays.fault("epsilon")), status(program)) == (1, 0)


def test_names_and_paths_stay_text(monkeypatch, tmp_path):
    code = "a\\\n#error no\r#error no\\"
    names = ['"); exit(0); //', "*/ ??/", code, "int", "größe\u202e"]
    plant(monkeypatch, "epsilon")
    x = ops.rms_norm(normal(8, name=names[0]), eps=1e-5).named(names[2])
    for name in names:
        x = ops.add(x, normal(8, name=name)).named(name)
    run, source = on_ggml(x), tmp_path / "it's a $bug??\\\n#error no\n.cpp"
    said = {f"ggnb.{key}": code for key in ("machine", "ggml_commit", "library", "preload")}
    run = gg.Trace(run.graph, run.store, title=code, metadata=dict(run.metadata) | said)
    gg.save(run, source)
    assert source.read_text().count("#error") > 3
    as_its_header_spells_it = source.with_name(source.name.replace("\n", "\\n"))
    program = built(source.rename(as_its_header_spells_it))
    assert (status(program, replays.fault("epsilon")), status(program)) == (1, 0)


def test_no_name_takes_the_variable_of_anothers_array(tmp_path):
    x, positions = normal(8, 2, 3, name="a_sections"), ops.tensor(np.arange(12))
    x = ops.rope(x, positions, mode="mrope", sections=(1, 1, 1, 1)).named("a")
    gg.save(x, tmp_path / "bug.cpp")
    assert "t_a_2_sections" in (tmp_path / "bug.cpp").read_text()
    assert status(built(tmp_path / "bug.cpp")) == 0


def test_only_an_unedited_reproducer_is_written_over(tmp_path):
    node, path = ops.neg(normal(3)), tmp_path / "bug.cpp"
    for _ in range(2):
        gg.save(node, path)
    assert kind_of(path) is Kind.PROGRAM
    for text in (path.read_text() + "// mine\n", "int main() {}\n"):
        path.write_text(text)
        with pytest.raises(gg.Error, match="left as it is"):
            gg.save(node, path)
        assert path.read_text() == text


def test_bad_arguments_name_the_cause(tmp_path):
    report = gg.check(gg.run(ops.log(ops.tensor([-1.0]))))
    cases = [(report, "Pass one of its .findings"), (report.findings[0], "the fault of a kernel")]
    for finding, message in cases:
        with pytest.raises(gg.Error, match=message):
            gg.reduce(finding, library=tmp_path)
    with pytest.raises(gg.Error, match="no node"):
        gg.save(normal(3), tmp_path / "bug.cpp")
