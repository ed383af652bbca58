"""A LoRA's nodes and scale, against a merged model."""

import shutil
import sys

import numpy as np
import pytest

import ggnb as gg
from ggnb import ops
from ggnb._analysis import lora
from support import models, needs
from support.comparing import assert_healthy, only_finding
from support.loras import ALPHA, MODULES, RANK, adapter, converted, merged, written
from support.small_runs import command, compared, recorded, tokenizer

needs.module("torch")

PROMPTED = "-p", models.PROMPT, "-no-cnv"


def completed(folder, *flags, kind="F16"):
    return recorded(folder, *PROMPTED, *flags, model=models.small_llama(kind))


@pytest.mark.parametrize(
    ("kind", "stored", "dtype"),
    [("F32", "f4", "float32"), ("F16", "f2", "bfloat16"), ("Q4_0", "f2", "float32")],
)
def test_a_healthy_lora(tmp_path, kind, stored, dtype):
    path = written(tmp_path / "lora.gguf", adapter(), dtype=stored)
    run = completed(tmp_path, "--lora", path, kind=kind)
    report = compared(run, merged(adapter(), dtype=dtype))
    assert_healthy(report)
    assert any("lora.gguf merged into 28 weights at scale 0.25" in note for note in report.notes)


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_wrong_lora_scale_and_its_fixes(tmp_path, kind):
    path, model = written(tmp_path / "lora.gguf", adapter(), alpha=4.0), merged(adapter())
    run = completed(tmp_path, "--lora", path, kind=kind)
    (finding,) = compared(run, model).findings
    assert (finding.kind, finding.op) == ("lora-scale", "SCALE")
    assert "blk.0.attn_q.weight has scale 1; 0.25 fits the reference" in finding.message
    assert f"--lora-scaled {path}:0.25 " in finding.fix
    assert f"adapter.lora.alpha to {ALPHA:g}." in finding.fix
    if kind == "F16":
        assert_healthy(compared(completed(tmp_path, "--lora-scaled", f"{path}:0.25"), model))


def test_one_of_two_adapters_has_a_wrong_scale(tmp_path):
    first, second = adapter(), adapter(["q_proj", "up_proj"], seed=2)
    paths = written(tmp_path / "first.gguf", first), written(tmp_path / "second.gguf", second)
    run = completed(tmp_path, "--lora-scaled", f"{paths[0]}:1,{paths[1]}:2")
    (finding,) = compared(run, merged(first, second)).findings
    assert "has scale 0.5; 0.25 fits" in finding.message
    assert f"--lora-scaled {paths[1]}:1 " in finding.fix


def test_an_adapter_that_is_given_twice(tmp_path):
    path = written(tmp_path / "lora.gguf", adapter())
    again = shutil.copyfile(path, tmp_path / "again.gguf")
    run = completed(tmp_path, "--lora", f"{path},{again}")
    (finding,) = compared(run, merged(adapter())).findings
    assert "is applied 2 times, for a scale of 0.5; 0.25 fits" in finding.message
    assert finding.fix == "Give the adapter once."


@pytest.fixture(scope="module")
def merged_files(tmp_path_factory):
    """The merged model's folder, and a run of its GGUF."""
    folder, model = tmp_path_factory.mktemp("merged"), merged(adapter())
    model.save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    path, base = folder / "merged.gguf", gg.load(models.small_llama())
    data = models.small_llama().read_bytes()
    for name, a, b in converted(adapter()):
        weight = base[name].numpy()
        old, new = (w.astype("f2").tobytes() for w in (weight, weight + ALPHA / RANK * b @ a))
        data = data.replace(old, new)
    path.write_bytes(data)
    return folder / "model", path, recorded(folder, *PROMPTED, model=path)


def test_against_a_run_of_the_merged_model(tmp_path, merged_files):
    *_, reference = merged_files
    path = written(tmp_path / "lora.gguf", adapter())
    run = completed(tmp_path, "--lora", path)
    assert_healthy(gg.compare(run, reference), share=0.5)
    assert "exchange the two sides" in gg.compare(reference, run).findings[0].fix
    (finding,) = gg.compare(completed(tmp_path, "--lora-scaled", f"{path}:4"), reference).findings
    assert "has scale 1; 0.25 fits" in finding.message
    assert f"--lora-scaled {path}:1 " in finding.fix


def test_diagnose_tells_a_wrong_alpha_from_the_right_one(tmp_path, merged_files):
    def diagnosed(alpha):
        path = written(tmp_path / "lora.gguf", adapter(), alpha)
        return gg.diagnose(command(*PROMPTED, "--lora", path), hf=merged_files[0])

    (finding,) = diagnosed(4 * ALPHA).findings
    assert (finding.kind, finding.op, finding.layer) == ("lora-scale", "SCALE", 0)
    assert f"adapter.lora.alpha to {ALPHA:g}." in finding.fix
    assert_healthy(diagnosed(ALPHA))


def test_an_adapter_on_a_model_that_has_it_merged(tmp_path, merged_files):
    folder, model, _ = merged_files
    path = written(tmp_path / "lora.gguf", adapter())
    run = recorded(tmp_path, *PROMPTED, "--lora", path, model=model)
    (finding,) = gg.compare(run, gg.from_transformers(folder, like=run)).findings
    assert finding.kind == "lora-scale"
    assert "it is applied twice: run without it" in finding.fix


def test_a_scale_that_rounding_hides_is_not_passed(tmp_path):
    faint = adapter(["q_proj"], size=1e-4)
    run = completed(tmp_path, "--lora", written(tmp_path / "lora.gguf", faint), kind="Q4_0")
    report = compared(run, merged(faint))
    assert report.verdict == "incomplete"
    assert "to check its scale" in report.notes[0]


def test_an_adapter_that_only_one_side_has(tmp_path):
    some = adapter(["q_proj", "v_proj"])
    run = completed(tmp_path, "--lora", written(tmp_path / "lora.gguf", some))
    (finding,) = compared(run).findings
    assert finding.kind == "lora-scale"
    assert "0.25; 0 fits" in finding.message
    assert "the reference lacks it" in finding.fix
    more = merged(some, adapter(["up_proj"]))
    only_finding(compared(run, more), "blk.0.ffn_up.weight", "low rank", "--lora")
    other = merged(adapter(["q_proj", "v_proj"], seed=2))
    only_finding(compared(run, other), "blk.0.attn_q.weight", "the same adapter")


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_run_without_the_adapter(tmp_path, kind):
    report = compared(completed(tmp_path, kind=kind), merged(adapter()))
    only_finding(report, "blk.0.attn_q.weight", "low rank", "--lora")


def test_two_runs_of_which_one_skips_a_weights_adapter(tmp_path):
    whole, part = (
        completed(tmp_path, "--lora", written(tmp_path / f"{len(some)}.gguf", adapter_of(some)))
        for some in (MODULES, MODULES[:-1])
    )
    finding = only_finding(gg.compare(part, whole), "ffn_out-0", "LoRA", "blk.0.ffn_down.weight")
    assert (finding.kind, finding.op, finding.count) == ("lora-scale", "MUL_MAT", 4)
    (finding,) = gg.compare(whole, part).findings
    assert "LoRA" in finding.message
    assert "blk.0.ffn_down.weight" in finding.message


def adapter_of(modules):
    return {name: ab for name, ab in adapter().items() if name.split(".")[-2] in modules}


# Decodes two tokens after each step, which is an adapter with its scale, "none" or "clear".
SWITCHING = """
import ctypes, sys, llama_cpp as llama
llama.llama_backend_init()
model = llama.llama_model_load_from_file(sys.argv[1].encode(), llama.llama_model_default_params())
params = llama.llama_context_default_params()
params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
context = llama.llama_init_from_model(model, params)
for step in sys.argv[2:]:
    if step == "clear":
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        continue
    if step != "none":
        path, scale = step.rsplit(":", 1)
        adapter = llama.llama_adapter_lora_init(model, path.encode())
        adapters, scales = (type(adapter) * 1)(adapter), (ctypes.c_float * 1)(float(scale))
        assert llama.llama_set_adapters_lora(context, adapters, 1, scales) == 0
    ids = (llama.llama_token * 2)(504, 3575)
    assert llama.llama_decode(context, llama.llama_batch_get_one(ids, 2)) == 0
"""


def switched(folder, *steps):
    needs.module("llama_cpp")
    written(folder / "a.gguf", adapter())
    written(folder / "b.gguf", adapter(seed=2))
    written(folder / "activated.gguf", adapter(), invocation=[504])
    words = [sys.executable, "-c", SWITCHING, models.small_llama(), *steps]
    run = gg.record(words, out=folder / "run.ggtrace", cwd=folder)
    assert run.returncode == 0, run.stderr
    return run


@pytest.mark.parametrize(
    ("steps", "then", "now"),
    [
        (("none", "a.gguf:1"), "no LoRA", "a LoRA (a.gguf) at scale 0.25."),
        (("a.gguf:1", "a.gguf:2"), "a LoRA at scale 0.25", "a LoRA at scale 0.5."),
        (("a.gguf:1", "b.gguf:1"), "a LoRA (a.gguf) at scale", "a LoRA (b.gguf) at scale 0.25."),
    ],
)
def test_cells_that_were_computed_with_other_adapters(tmp_path, steps, then, now):
    (finding,) = gg.check(switched(tmp_path, *steps)).findings
    assert (finding.kind, finding.node, finding.evaluation) == ("stale cache", "cache_k_l0", 1)
    assert f"evaluation 0 with {then}" in finding.message
    assert finding.message.endswith(now)


def test_an_alora_may_go_on_from_the_base_models_cells(tmp_path):
    run = switched(tmp_path, "none", "activated.gguf:1", "clear", "b.gguf:1", "none")
    assert_healthy(gg.check(run))
    (tmp_path / "activated.gguf").unlink()
    (finding,) = gg.check(run.path).findings
    assert "whether this is one cannot be told" in finding.message


@pytest.mark.parametrize("form", ["product", "experts", "embeddings"])
def test_adapters_are_known_by_structure(form):
    rng, experts = np.random.default_rng(0), (3,) if form == "experts" else ()

    def weight(*shape):
        return ops.tensor(rng.normal(size=(*experts, *shape)))

    x = ops.input("x", ne=(16, 1, 5) if experts else (16, 5))
    ids = ops.input("ids", ne=(2, 5) if experts else (5,), type="i32")

    def times(matrix, operand):
        return ops.mul_mat_id(matrix, operand, ids) if experts else ops.mul_mat(matrix, operand)

    if form == "embeddings":
        w, a = weight(24, 16), weight(24, 2)
        base, inner, b = ops.get_rows(w, ids), ops.get_rows(a, ids), weight(16, 2)
    else:
        w, a = weight(24, 16), weight(2, 16)
        base, inner, b = times(w, x), times(a, x), weight(24, 2)
    once = ops.add(base, ops.scale(times(b, inner), 0.5))
    twice = ops.add(times(b, inner), once)
    (use,) = lora.adapted(gg.Graph(twice)).values()
    assert (use.weight, use.base, use.result) == (w, base, twice)
    assert [found[:3] for found in use.adapters] == [(a, b, 0.5), (a, b, 1.0)]
    assert not lora.adapted(gg.Graph(ops.add(base, times(b, ops.tanh(inner)))))
