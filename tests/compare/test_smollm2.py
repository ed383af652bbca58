"""Faults planted in SmolLM2's GGUF, run by real llama.cpp, against transformers."""

import itertools
import mmap
import struct

import numpy as np

import ggnb as gg
from ggnb._analysis.measures import nmse
from support import conversion, models, recordings
from support.comparing import assert_healthy, only_finding, smollm2_reference, tried
from support.planting import planted

TYPES = ["F16", "Q8_0", "Q4_K_M"]


def set_key(path, key, form, value):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        struct.pack_into(form, data, data.find(key.encode()) + len(key) + 4, value)


def rope_base(w, path):
    set_key(path, "llama.rope.freq_base", "<f", 1e4)
    return "Qcur-0", (
        "Qcur-0 and Kcur-0 (ROPE), and 29 more layers: freq_base is 10000; 100000 fits the "
        "reference (NMSE 1e-3 → < 1e-12). llama.rope.freq_base is 10000, but the reference's "
        "rope_theta is 100000. Try --override-kv llama.rope.freq_base=float:100000"
    )


def rope_mode(w, path):
    for layer, part in itertools.product(range(30), "qk"):
        rows = w.stored(f"blk.{layer}.attn_{part}.weight")
        rows[...] = conversion.separated(rows.copy(), 64)
    return "Qcur-0", "29 more layers: mode is 'normal'; 'neox' fits", "interleave"


def epsilon(w, path):
    set_key(path, "llama.attention.layer_norm_rms_epsilon", "<f", 1e-6)
    flag = "--override-kv llama.attention.layer_norm_rms_epsilon=float:1e-5"
    return "norm-0", "(RMS_NORM), and 29 more layers: eps is 1e-6; 1e-5 fits", flag


def key_rows(w, path):
    rows = w.stored("blk.7.attn_k.weight")
    rows[...] = conversion.separated(rows.copy(), 64)
    return "blk.7.attn_k.weight", "rows are mis-ordered", "interleaved in heads of 64"


def gate_for_up(w, path):
    w.swap("blk.12.ffn_gate.weight", "blk.12.ffn_up.weight")
    return "blk.12.ffn_gate.weight", "and blk.12.ffn_up.weight: they are swapped"


def scaled_matrix(w, path):
    w.scale("blk.20.ffn_down.weight", 1.01)
    return "blk.20.ffn_down.weight", "model.layers.20.mlp.down_proj.weight × 1.01."


def offset_norm(w, path):
    w["blk.3.ffn_norm.weight"] += 1
    return "blk.3.ffn_norm.weight", "post_attention_layernorm.weight + 1"


def extra_bos(w, path):
    set_key(path, "tokenizer.ggml.add_bos_token", "?", True)
    return "inp_tokens", "extra BOS token at position 0", "add_bos_token=bool:false"


FAULTS = [
    rope_mode,
    epsilon,
    rope_base,
    key_rows,
    gate_for_up,
    scaled_matrix,
    offset_norm,
    extra_bos,
]


def pytest_generate_tests(metafunc):
    """By default, the types take turns."""
    exhaustive = metafunc.config.getoption("--exhaustive")
    if "fault" in metafunc.fixturenames:
        cases = (
            itertools.product(FAULTS, TYPES) if exhaustive else zip(FAULTS, TYPES * 3, strict=False)
        )
        metafunc.parametrize(("fault", "kind"), list(cases))
    if "release" in metafunc.fixturenames:
        kinds, ways = [*TYPES, "Q4_0"], list(itertools.product(["b9222", "1.0"], ["on", "off"]))
        cases = itertools.product(kinds, ways) if exhaustive else zip(kinds, ways, strict=True)
        metafunc.parametrize(("kind", "release", "flash"), [(kind, *way) for kind, way in cases])


def test_a_planted_fault_is_named(fault, kind, tmp_path):
    path = tmp_path / "model.gguf"
    with planted(models.smollm2_gguf(kind), path) as weights:
        node, *words = fault(weights, path)
    run = gg.record(recordings.completion_command(path), out=tmp_path / "run.ggtrace")
    ref = smollm2_reference()
    finding = only_finding(gg.compare(run, ref), node, *words)
    if fault is not extra_bos:
        traces = recordings.smollm2(kind).first(), run.first(), tried(finding, run.first(), ref)
        healthy, faulty, mended = (gg.run(t.graph, rounding="none")[-1].numpy() for t in traces)
        assert nmse(mended, healthy) < nmse(faulty, healthy) / 10
    path.unlink()


def test_a_healthy_file_has_no_finding(kind, release, flash, tmp_path):
    if release == "b9222":
        run = recordings.smollm2(kind, flags=("-fa", "off") if flash == "off" else ())
    else:
        file, out = models.smollm2_gguf(kind), tmp_path / "run.ggtrace"
        run = conversion.recorded(file, out, [models.PROMPT_IDS], flash_attention=flash == "on")
    assert bool(run.first().find(op="FLASH_ATTN_EXT")) == (flash == "on")
    report = gg.compare(run, smollm2_reference())
    assert_healthy(report, 0.99)
    assert [row["reference"] is not None for row in report.tables["weights"].rows] == [True] * 272


def test_a_scale_on_some_layers_only():
    trace = recordings.smollm2("Q8_0").first()
    patch = {f"[QK]cur-{layer}": {"freq_scale": 0.5} for layer in (5, 11, 17)}
    report = gg.compare(gg.run(trace.graph, patch=patch), smollm2_reference())
    words = "2 more layers (11 and 17): freq_scale is 0.5; 1 fits"
    assert "--override-kv" not in only_finding(report, "Qcur-5", words).fix


def test_micro_batches_and_decode_steps_are_followed():
    flags = ("-ub", "2", "-n", "3", "--override-kv", "llama.rope.freq_base=float:500000")
    run = recordings.smollm2("Q8_0", flags=flags)
    ref = gg.from_transformers(models.hub_folder(), like=run)
    assert ref["input_ids"].numpy()[:6].tolist() == [*models.PROMPT_IDS, models.PARIS]
    report = gg.compare(run, ref)
    only_finding(report, "Qcur-0", "freq_base is 500000; 100000 fits")
    assert report.checked > 4 * 900
    assert not report.unchecked


def test_a_graph_built_in_python():
    graph = gg.models.llama(gg.load(models.hub_folder()), models.PROMPT_IDS)
    assert_healthy(gg.compare(gg.run(graph, keep=()), smollm2_reference()))


def test_tokens_shifted_by_one_blame_the_input():
    trace = recordings.smollm2("Q8_0").first()
    shifted = gg.run(trace.graph, patch={"inp_tokens": np.roll(models.PROMPT_IDS, 1)})
    finding = only_finding(gg.compare(shifted, smollm2_reference()), "inp_tokens", "shifted by 1")
    assert tried(finding, shifted)[-1].numpy().argmax() == models.PARIS
