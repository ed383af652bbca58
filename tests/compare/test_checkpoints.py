"""References from real checkpoints: streamed, quantised, incomplete, or on a hub."""

import functools
import importlib
import json
import random
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb._analysis.measures import nmse
from ggnb._capture.transformers import model_behind
from ggnb._core import spool
from ggnb._diagnose.compare import blame
from support import checkpoints, conversion, mock_hub, needs, recordings, zoo
from support.comparing import assert_healthy
from support.zoo.table import VOCAB

torch = needs.module("torch")
transformers = needs.module("transformers")
lazy = importlib.import_module("ggnb._capture.lazy")  # which imports torch

IDS = [1, 5, 9, 3, 7, 20]
# Experts that are stacked on load, weights used by a parent module, and a renamed, tied head.
SAMPLE = ["mixtral", "mamba", "llama3"]


@pytest.fixture
def spooled(monkeypatch):
    """Even a tiny model's arrays go to files."""
    monkeypatch.setattr(spool, "IN_MEMORY", 0)
    monkeypatch.setattr(spool, "_SMALL", 1)


def recorded(gguf):
    return conversion.recorded(gguf, Path(recordings.folder(), f"of-{gguf.stem}.ggtrace"), [IDS])


@functools.cache
def run_of(name):
    return recorded(zoo.gguf(name))


def loaded(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    return kind.from_pretrained(folder, attn_implementation="eager", **options)


def changed(folder, name, without=(), **config):
    tensors = checkpoints.tensors_of(zoo.checkpoint(name))
    tensors = {key: tensor for key, tensor in tensors.items() if key not in without}
    return checkpoints.write(folder, zoo.checkpoint(name), tensors, **config)


def assert_same(ref, other):
    assert [value.name for value in ref] == [value.name for value in other]
    for mine, theirs in zip(ref, other, strict=True):
        np.testing.assert_allclose(mine.numpy(), theirs.numpy(), 1e-4, 1e-5, err_msg=mine.name)


def test_streaming_changes_no_name_and_no_value(exhaustive, spooled):
    for name in zoo.NAMES if exhaustive else SAMPLE:
        model = loaded(zoo.checkpoint(name))
        model.config.use_cache = False
        whole = gg.from_torch(model, input_ids=torch.tensor([IDS]))
        for given in (zoo.checkpoint(name), model):
            ref = gg.from_transformers(given, prompt=IDS)
            assert_same(ref, whole)
            assert ref.metadata["ggnb.calls"] == whole.metadata["ggnb.calls"]


@pytest.mark.parametrize("name", SAMPLE)
def test_no_more_than_a_layer_is_in_memory(name, tmp_path, monkeypatch, spooled):
    loaded(zoo.checkpoint(name), dtype=torch.bfloat16).save_pretrained(tmp_path)
    made, peaks, dense = weakref.WeakValueDictionary(), [], lazy.Lazy.dense

    def counting(weight):
        values = dense(weight)
        if values.untyped_storage().data_ptr() and VOCAB not in values.shape[:1]:
            made[id(values)] = values
        peaks.append(sum({t.data_ptr(): t.numel() for t in made.values()}.values()))
        return values

    monkeypatch.setattr(lazy.Lazy, "dense", counting)
    model = model_behind(gg.from_transformers(tmp_path, prompt=IDS)).model
    assert all(isinstance(weight, lazy.Lazy) for weight in model.parameters() if weight.ndim > 1)
    layer = sum(weight.numel() for key, weight in model.named_parameters() if ".layers.0." in key)
    assert 0 < max(peaks) < 2 * layer  # stacking experts holds them twice
    assert not made


def test_activations_and_checkpoints_lie_in_files(spooled, monkeypatch):
    verifications, enter = [], blame.enter

    def noting(ledger, done, **options):
        verifications.append(done)
        enter(ledger, done, **options)

    monkeypatch.setattr(blame, "enter", noting)
    run = run_of("llama")
    ref = gg.from_transformers(zoo.checkpoint("llama"), like=run)
    assert_healthy(gg.compare(run, ref))
    assert all(spool.is_mapped(ref.store.buffer(node)) for node in ref.graph.nodes)
    assert all(map(spool.is_mapped, verifications[0].replay.fixed.values()))


def test_a_saved_reference_has_the_weights(tmp_path, spooled):
    ref = gg.from_transformers(zoo.checkpoint("mixtral"), prompt=IDS)
    gg.save(ref, tmp_path / "ref.ggtrace")
    assert_same(gg.load(tmp_path / "ref.ggtrace"), ref)


def test_a_loaded_model_may_change_afterwards():
    model = loaded(zoo.checkpoint("llama"), dtype=torch.bfloat16)
    ref, before = gg.from_transformers(model, prompt=IDS), model.lm_head.weight.detach().float()
    model.lm_head.weight.data.zero_()
    assert np.array_equal(ref["lm_head.weight"].numpy(), before.numpy())


def test_an_overwritten_checkpoint_is_an_error(tmp_path):
    folder = changed(tmp_path / "model", "llama", architectures=None)
    ref = gg.from_transformers(folder, prompt=IDS)
    weights = ref["lm_head.weight"], ref["model.layers.0.mlp.up_proj.weight"]
    assert all(weight.numpy().any() for weight in weights)
    (folder / "model.safetensors").write_bytes(b"")
    for weight in weights:
        with pytest.raises(gg.Error, match="has changed since it was opened"):
            weight.numpy()


def test_a_lazy_weight_can_be_written_to():
    stored = np.arange(6, dtype=np.float32).reshape(2, 3)
    stored.flags.writeable = False
    weight = torch.nn.Parameter(lazy.Lazy.of((2, 3), lambda: stored))
    weight.data[1].mul_(2)
    assert weight.tolist() == [[0, 1, 2], [6, 8, 10]]
    weight.data = torch.ones(2, 3)
    assert (weight.sum().item(), stored.sum()) == (6, 15)


def test_shards_and_pytorch_files(tmp_path):
    source = zoo.checkpoint("llama")
    ref = gg.from_transformers(source, prompt=IDS)
    loaded(source).save_pretrained(tmp_path / "shards", max_shard_size="200KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert_same(gg.from_transformers(tmp_path / "shards", prompt=IDS), ref)
    folder = changed(tmp_path / "pickle", "llama")
    (folder / "model.safetensors").unlink()
    for mappable in (True, False):
        path = folder / "pytorch_model.bin"
        path.unlink(missing_ok=True)
        torch.save(loaded(source).state_dict(), path, _use_new_zipfile_serialization=mappable)
        other = gg.from_transformers(folder, prompt=IDS)
        assert_same(other, ref)
        assert ("held in memory" in repr(other)) != mappable


def quantised(folder, name, strategy, edit=lambda tensors: None):
    tensors = checkpoints.tensors_of(zoo.checkpoint(name))
    if strategy == "mxfp4":
        tensors, settings = checkpoints.mxfp4(tensors)
    else:
        tensors, settings = checkpoints.fp8(tensors, strategy)
    edit(tensors)
    return checkpoints.write(folder, zoo.checkpoint(name), tensors, quantization_config=settings)


@pytest.mark.parametrize("strategy", ["tensor", "channel", "block", "block_inv"])
def test_fp8_weights_are_those_that_were_quantised(strategy, tmp_path):
    folder = quantised(tmp_path / "fp8", "llama", strategy)
    ref = gg.from_transformers(folder, prompt=IDS)
    for name, weight in checkpoints.tensors_of(zoo.checkpoint("llama")).items():
        assert nmse(ref[name].numpy(), weight) < 2e-3, name  # three bits of mantissa leave 7e-4
    assert not ref.find("*scale*")
    assert "Read 21 quantised weights" in repr(ref)


@pytest.mark.parametrize(
    ("name", "strategy", "scale"),
    [
        ("qwen3_moe", "block_inv", "model.layers.1.self_attn.o_proj.weight_scale_inv"),
        ("gpt_oss", "mxfp4", "model.layers.1.mlp.experts.down_proj_scales"),
    ],
)
def test_scales_are_applied_as_llama_cpp_s_converter_applies_them(name, strategy, scale, tmp_path):
    def double(tensors):
        tensors[scale] = tensors[scale] + (1 if strategy == "mxfp4" else tensors[scale])

    right = quantised(tmp_path / "right", name, strategy)
    doubled = quantised(tmp_path / "doubled", name, strategy, double)
    gguf = zoo.convert(right, tmp_path / f"{strategy}.gguf")
    run = recorded(gguf)
    assert_healthy(gg.compare(run, gg.from_transformers(right, like=run)), 0.8)
    assert_healthy(gg.compare(gguf, right), 0.8)
    culprit = "blk.1.ffn_down_exps.weight" if strategy == "mxfp4" else "blk.1.attn_output.weight"
    for pair in ((gguf, doubled), (run, gg.from_transformers(doubled, like=run))):
        assert [finding.node for finding in gg.compare(*pair).findings] == [culprit]


def test_a_weight_without_usable_scales_is_not_judged_against(tmp_path):
    weight = "model.layers.2.mlp.down_proj.weight"
    scale, fp8 = f"{weight}_scale", functools.partial(quantised, name="llama", strategy="channel")
    whole = fp8(tmp_path / "whole")
    lacking = fp8(tmp_path / "lacking", edit=lambda tensors: tensors.pop(scale))
    odd = fp8(tmp_path / "odd", edit=lambda tensors: tensors.update({scale: np.ones(5, "f4")}))
    for folder in (lacking, odd):
        report = gg.compare(whole, folder)
        assert (report.verdict, len(report.findings)) == ("incomplete", 0)
        assert f"{weight} could not be read" in str(report)
    assert gg.from_transformers(lacking, prompt=IDS).metadata["ggnb.missing"] == [weight]
    with pytest.raises(gg.Error, match=f"scales of {weight} are in an unknown format"):
        gg.from_transformers(odd, prompt=IDS)


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.embed_tokens.weight"),
        ("llama", "model.layers.1.post_attention_layernorm.weight"),
        ("mixtral", "model.layers.2.block_sparse_moe.experts.1.w3.weight"),
    ],
)
def test_a_missing_weight_makes_the_report_incomplete(name, lacking, tmp_path):
    run = run_of(name)
    ref = gg.from_transformers(changed(tmp_path / "model", name, [lacking]), like=run)
    gg.save(ref, tmp_path / "ref.ggtrace")
    (missing,) = ref.metadata["ggnb.missing"]
    assert missing not in ref
    for report in (gg.compare(run, ref), gg.compare(run, tmp_path / "ref.ggtrace")):
        assert (report.verdict, len(report.findings)) == ("incomplete", 0), report
        assert lacking in str(report)
        assert (report.checked > 0) == ("embed" not in lacking)


def test_no_missing_weight_causes_a_finding(exhaustive, tmp_path):
    for name in zoo.NAMES if exhaustive else ["falcon_h1"]:  # its converter folds factors in
        run = run_of(name)
        whole = gg.compare(run, gg.from_transformers(zoo.checkpoint(name), like=run))
        names = sorted(checkpoints.tensors_of(zoo.checkpoint(name)))
        for lacking in random.Random(name).sample(names, 3):
            folder = changed(tmp_path / name / lacking, name, [lacking])
            report = gg.compare(run, gg.from_transformers(folder, like=run))
            assert {f.kind for f in report.findings} <= {f.kind for f in whole.findings}, report
            assert "checkpoint lacks" in str(report)


@pytest.mark.parametrize("lacking", ["lm_head.weight", "model.layers.1.input_layernorm.weight"])
def test_a_file_is_not_judged_against_what_a_folder_lacks(lacking, tmp_path):
    report = gg.compare(zoo.gguf("llama"), changed(tmp_path / "model", "llama", [lacking]))
    assert (report.verdict, len(report.unchecked)) == ("incomplete", 1), report


def test_a_missing_weight_that_the_result_does_not_need_is_only_noted(tmp_path):
    folder = changed(tmp_path / "model", "bert", ["pooler.dense.weight"])
    ref = gg.from_transformers(folder, prompt=IDS)
    assert "lacks pooler.dense.weight" in repr(ref)
    assert "ggnb.missing" not in ref.metadata
    assert "encoder.layer.2.output.LayerNorm" in ref
    assert not ref.find("pooler.dense")


def test_a_checkpoint_that_contradicts_its_configuration(tmp_path):
    folder = changed(tmp_path / "model", "llama", vocab_size=100)
    with pytest.raises(gg.Error, match=r"lm_head.weight has shape \(128, 64\).*\(100, 64\)"):
        gg.from_transformers(folder, prompt=IDS)
    with pytest.raises(gg.Error, match="Only a model on the Hub has revisions"):
        gg.from_transformers(f"{folder}@main", prompt=IDS)
    at = changed(tmp_path / "model@2", "llama")
    assert "lm_head" in gg.from_transformers(at, prompt=IDS)


_OWN_CODE = """
import transformers

class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, input_ids):
        return 2 * super().forward(input_ids).logits
"""
_CLIENT = """
import json, sys, ggnb as gg
found = []
for name, trust in json.loads(sys.argv[1]):
    try:
        ref = gg.from_transformers(name, prompt=[1, 5], trust_remote_code=trust)
        result = ref[ref.metadata["ggnb.calls"][-1]["outputs"][0]]
        found.append((float(result.numpy().flat[0]), repr(ref)))
    except gg.Error as error:
        found.append((None, str(error)))
found.append(gg.compare(sys.argv[2], "hf://owner/name@v2").verdict)
print(json.dumps(found))
"""


def test_revisions_and_a_model_s_own_code_on_a_hub(tmp_path):
    own = changed(
        tmp_path / "own", "llama", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"}
    )
    (own / "own.py").write_text(_OWN_CODE)
    loaded(zoo.checkpoint("qwen2")).save_pretrained(tmp_path / "v2", max_shard_size="200KB")
    revisions = {"main": zoo.checkpoint("llama"), "v2": tmp_path / "v2", "refs/pr/1": own}
    asked = [
        ("owner/name", False),
        ("hf://owner/name@v2", False),
        ("owner/name@refs/pr/1", True),
        ("owner/name@refs/pr/1", False),
        ("owner/name@v3", False),
    ]
    with mock_hub.serving(revisions, tmp_path / "cache") as env:
        command = [sys.executable, "-c", _CLIENT, json.dumps(asked), zoo.gguf("qwen2")]
        *results, verdict = json.loads(subprocess.check_output(command, env=env))
    llama, qwen2 = (
        gg.from_transformers(zoo.checkpoint(name), prompt=[1, 5])["lm_head"].numpy().flat[0]
        for name in ("llama", "qwen2")
    )
    logits, texts = zip(*results, strict=True)
    assert logits[:4] == pytest.approx([llama, qwen2, 2 * llama, llama], abs=1e-4), texts
    assert ["trust_remote_code is not set" in text for text in texts[2:4]] == [False, True]
    assert not any("held in memory" in text for text in texts)
    assert (logits[4], "v3" in texts[4]) == (None, True)
    assert verdict == "ok"
