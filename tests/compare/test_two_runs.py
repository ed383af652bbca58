"""Two ggml runs, two model files, two logs, and bare arrays."""

import gzip

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._core.types import TYPES
from support import conversion, models, needs, oracle, recordings
from support.comparing import assert_healthy, only_finding, tried
from support.planting import planted

WEIGHT_TYPES = [name for name, t in TYPES.items() if t.quantised and name not in ("q8_1", "q8_K")]
RNG = np.random.default_rng(0)
X, A, B = (RNG.normal(size=shape).astype(np.float32) for shape in [(8, 64), (64, 64), (64, 64)])


def small(type="f32", eps=1e-5, act=ops.silu, a=A, x=X, **options):
    h = ops.rms_norm(given := ops.input("x", ne=(64, 8)), eps=eps).named("norm")
    h = act(ops.mul_mat(ops.tensor(a, name="a", type=type), h).named("up")).named("act")
    y = ops.mul_mat(ops.tensor(B, type=type), h).named("down") + given
    return gg.run(y.named("out"), {"x": x}, **options)


def rows(report):
    return {row["node"]: row for row in report.tables["nodes"].rows}


def test_two_backends_agree(backend):
    assert_healthy(gg.compare(small("q8_0", backend=backend), small("q8_0", rounding="none")), 0.99)


def test_a_node_too_large_for_the_machine_is_refused(monkeypatch):
    limit = "ggnb._diagnose.compare.sides.runs.overlap._MEMORY"
    monkeypatch.setattr(limit, 32 * X.size)
    assert gg.compare(small(), small()).ok
    monkeypatch.setattr(limit, 32 * X.size - 1)
    with pytest.raises(gg.Error, match=r"has 512 elements, .* more than this machine's 16\.0 KiB"):
        gg.compare(small(), small())


def test_own_error_is_told_from_inherited():
    report = gg.compare(small("q4_0"), small())
    assert_healthy(report, 0.99)
    found = rows(report)
    assert found["norm"]["nmse"] == found["up"]["inherited"] == found["act"]["own"] == 0
    assert found["up"]["own"] == found["up"]["nmse"] > 1e-3
    assert found["act"]["inherited"] == found["act"]["nmse"] > 1e-3
    assert np.array_equal(report.about.reference(found["act"]["index"]), small()["act"].numpy())


@pytest.mark.parametrize(
    ("fault", "node", "words"),
    [
        ({"eps": 1e-6}, "norm", "eps is 1e-6, but the reference's is 1e-5"),
        ({"act": ops.gelu}, "act", "the op is GELU, but the reference's is SILU"),
        ({"act": lambda h: ops.scale(ops.silu(h), 1.001)}, "act", "no such step"),
        ({"act": lambda h: h}, "down", "lacks the reference's act (SILU)"),
        ({"a": A * 1.02}, "a", "× 1.02"),
        ({"a": A.T}, "a", "transposed"),
        ({"x": np.roll(X, 1, axis=0)}, "x", "shifted by 1"),
    ],
)
def test_a_difference_is_found_under_quantisation_noise(fault, node, words):
    only_finding(gg.compare(small("q8_0", **fault), small("q5_0")), node, words)


def test_a_kernel_that_is_slightly_off_is_found_on_either_side():
    healthy = small("q8_0")
    faulty = gg.run(healthy.graph, patch={"up": healthy["up"].numpy() * 1.001})
    only_finding(gg.compare(faulty, small()), "up", "1.001")
    only_finding(gg.compare(small(), faulty), "up", "In the reference")


def test_attention_fused_and_not_is_the_same_computation():
    fused, plain = (
        recordings.tiny("qwen2-dense"),
        recordings.tiny("qwen2-dense", flash_attention=False),
    )
    assert_healthy(gg.compare(fused, plain))
    assert_healthy(gg.compare(plain[1], fused[1]))
    scale = fused[0].find(op="FLASH_ATTN_EXT")[0]
    faulty = gg.run(fused[0].graph, patch={scale.index: {"scale": 2 * scale.params["scale"]}})
    assert gg.compare(faulty, plain[0]).findings[0].kind == "structure"


def test_two_quantisations_and_a_wrong_rope_base():
    healthy = recordings.smollm2("Q8_0")
    faulty = recordings.smollm2("Q4_K_M", flags=("--override-kv", "llama.rope.freq_base=float:1e4"))
    report = gg.compare(faulty, healthy)
    words = "29 more layers: freq_base is 10000, but the reference's is 100000"
    finding = only_finding(report, "Qcur-0", words, "llama.rope.freq_base=float:100000")
    assert len(report.tables["parameters"].rows) == 60
    assert not report.unchecked
    assert tried(finding, faulty.first()).find("Kcur-29", op="ROPE")[0].params["freq_base"] == 1e5


def test_runs_on_different_prompts_blame_the_input(tmp_path):
    file = models.tiny_models("qwen2-dense")["qwen2-dense"]
    longer = conversion.recorded(file, tmp_path / "run.ggtrace", [[1, 1, 20, 30, 40, 50]])
    report = gg.compare(longer, recordings.tiny("qwen2-dense"))
    only_finding(report, "inp_tokens", "an extra token at position")
    assert "different tokens" in report.unchecked[0].reason


def test_quantisation_damage_is_ranked_and_is_no_finding():
    report = gg.compare(models.smollm2_gguf("Q4_K_M"), models.hub_folder())
    assert_healthy(report, 0.99)
    table = report.tables["weights"].rows
    assert [row["nmse"] for row in table] == sorted((row["nmse"] for row in table), reverse=True)
    assert (table[0]["type"], table[-1]["type"]) == ("q4_K", "f32")


@pytest.mark.parametrize("reference", ["gguf", "safetensors"])
def test_conversion_faults(reference, tmp_path):
    with planted(models.smollm2_gguf("Q4_0"), tmp_path / "model.gguf") as w:
        keys = w.stored("blk.7.attn_k.weight")
        keys[...] = conversion.separated(keys.copy(), 64)
        w.swap("blk.2.ffn_gate.weight", "blk.2.ffn_up.weight")
        w.scale("blk.9.attn_v.weight", 0.99)
        w["blk.4.attn_norm.weight"] += 1
        w.block_scales("blk.11.ffn_down.weight")[5, 3] = np.nan
    other = models.smollm2_gguf("Q8_0") if reference == "gguf" else models.hub_folder()
    found = {f.node: f for f in gg.compare(tmp_path / "model.gguf", other).findings}
    assert {node: finding.kind for node, finding in found.items() if "blk.2." not in node} == {
        "blk.7.attn_k.weight": "weight-order",
        "blk.9.attn_v.weight": "weight-scale",
        "blk.4.attn_norm.weight": "weight-offset",
        "blk.11.ffn_down.weight": "weight",
    }
    assert [f.kind for node, f in found.items() if "blk.2." in node] == ["weight-swap"]
    assert "the first in row 5" in found["blk.11.ffn_down.weight"].message
    (tmp_path / "model.gguf").unlink()


@pytest.mark.parametrize("type", WEIGHT_TYPES)
def test_no_type_s_quantisation_is_a_finding(type):
    values = np.random.default_rng(1).standard_t(8, (64, 512)).astype(np.float32)
    ids = ops.tensor(np.arange(64))
    leaves = oracle.quantised(values, type), ops.tensor(values)
    runs = [gg.run(ops.get_rows(leaf.named("w"), ids)) for leaf in leaves]
    assert_healthy(gg.compare(*runs))
    assert_healthy(gg.compare(*runs[::-1]))


def test_missing_tensors_and_other_hyperparameters(tmp_path):
    tensors = {"blk.0.a.weight": A, "blk.0.a.bias": X[0], "blk.1.a.weight": B}
    right = conversion.write(tmp_path / "a.gguf", "llama", {"rope.freq_base": 1e5}, tensors)
    del tensors["blk.0.a.bias"]
    wrong = conversion.write(tmp_path / "b.gguf", "llama", {"rope.freq_base": 1e4}, tensors)
    missing, key = gg.compare(wrong, right).findings
    assert (missing.node, missing.kind) == ("blk.0.a.bias", "weight-missing")
    assert key.fix == "Try --override-kv llama.rope.freq_base=float:100000"
    assert gg.compare(right, right).ok


def logged(trace, path):
    path.write_text(gg.to_log(trace), encoding="utf-8")
    return path


def test_two_logs_part_where_the_fault_is(tmp_path):
    sample = needs.sample("smollm2-q8_0.b9222.log.gz")
    same = gg.compare(sample, sample)
    assert same.ok
    assert "coarse" in same.notes[0]
    assert gg.compare(sample, needs.sample("smollm2-q8_0.b6191.log")).ok

    head, name, rest = gzip.decompress(sample.read_bytes()).decode().partition("ffn_gate-3 =")
    before, _, after = rest.partition("sum = ")
    (tmp_path / "sum.log").write_text(f"{head}{name}{before}sum = 77{after.lstrip('-')}")
    only_finding(gg.compare(tmp_path / "sum.log", sample), "ffn_gate-3", "the sum is 77")


def test_a_log_against_a_log_or_a_run(tmp_path):
    healthy = recordings.smollm2("Q8_0").first()
    healthy = gg.run(healthy.graph)
    faulty = gg.run(healthy.graph, patch={"[QK]cur-6": {"freq_base": 1e4}})
    logs = logged(faulty, tmp_path / "faulty.log"), logged(healthy, tmp_path / "healthy.log")
    for pair in (logs, (logs[0], healthy), (faulty, logs[1])):
        finding = only_finding(gg.compare(*pair), "Qcur-6", "this is where it parts")
        assert finding.op == "ROPE"


def test_a_nan_in_a_log(tmp_path):
    healthy = small()
    faulty = gg.run(healthy.graph, patch={"up": np.where(np.eye(8, 64, 30), np.nan, healthy["up"])})
    only_finding(gg.compare(logged(faulty, tmp_path / "a"), logged(healthy, tmp_path / "b")), "up")


def test_bare_arrays(tmp_path):
    trace, right = small("q8_0"), small()
    arrays = {name: right[name].numpy() for name in ("norm", "up", "out")}
    np.savez(tmp_path / "right.npz", **arrays)
    for obj, ref in [(trace, arrays), (trace, tmp_path / "right.npz"), (trace, arrays["out"])]:
        report = gg.compare(obj, ref)
        assert report.ok
        assert report.unchecked
        assert report.notes[0].startswith("Only a coarse comparison is possible with bare arrays")
    assert gg.compare(trace["up"], right["up"]).ok
    assert gg.compare(X, X + 1e-6).ok
    only_finding(gg.compare(small(a=-A), arrays), "up", "parts from the reference")
    only_finding(gg.compare(trace, X[:3]), "out", "has shape (8, 64)")
