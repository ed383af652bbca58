"""Safetensors, model folders and the Hub."""

import json
import os
import pickle
import shutil

import huggingface_hub as hub
import ml_dtypes
import numpy as np
import pytest
from formats.building import loaded, raw_safetensors, write_gguf
from safetensors.numpy import save_file

import ggnb as gg
from ggnb._formats import vocabulary
from support import models, needs

ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    save_file({"a": ROWS}, folder / shards["a"])
    save_file({"b": -ROWS}, folder / shards["b"])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text('{"hidden_size": 3}', encoding="utf-8-sig")
    return folder


def test_every_dtype_that_torch_saves(tmp_path):
    torch, saving = needs.module("torch"), needs.module("safetensors.torch")
    types = {
        "float64": "f64",
        "float32": "f32",
        "float16": "f16",
        "bfloat16": "bf16",
        "float8_e4m3fn": "f8_e4m3",
        "float8_e5m2": "f16",
        "int64": "i64",
        "int8": "i8",
        "uint8": "i16",
        "uint32": "i64",
        "bool": "i8",
    }
    tensors = {name: torch.tensor(ROWS * 20).to(getattr(torch, name)) for name in types}
    saving.save_file(tensors, tmp_path / "m", metadata={"format": "pt"})
    trace = gg.load(tmp_path / "m")
    assert {value.name: value.type for value in trace} == types
    for name, tensor in tensors.items():
        assert trace[name].numpy().astype(float).tolist() == tensor.double().tolist()
    assert trace.metadata == {"format": "pt"}
    assert "Read as i16, because ggml has no uint8: uint8." in repr(trace)


def test_odd_tensors_do_not_spoil_the_file(tmp_path):
    five = np.arange(24, dtype=ml_dtypes.bfloat16).reshape(2, 3, 1, 2, 2)
    tensors = {
        "byte": ("I8", [], b"\7"),  # leaves the rest unaligned
        "five": ("BF16", five.shape, five.tobytes()),
        "empty": ("F32", [0, 3], b""),
        "packed": ("F4", [4], b"ab"),
        "huge": ("U64", [1], b"\xff" * 8),
    }
    trace = loaded(tmp_path, raw_safetensors(tensors))
    assert trace["byte"].numpy().tolist() == [7]
    assert np.array_equal(trace["five"], five.reshape(6, 1, 2, 2))
    assert trace["five"].stats.sum == 276
    assert trace["empty"].shape == (0, 3)
    assert not trace["packed"].complete
    assert "Slowest axes merged, because ggml has only four: five." in repr(trace)
    with pytest.raises(gg.Error, match="too large for i64"):
        trace["huge"].numpy()


def test_a_folder_its_index_and_each_shard_open_the_whole_model(sharded):
    for source in (sharded, *sharded.glob("model*")):
        trace = gg.load(source)
        assert np.array_equal(trace["a"], ROWS)
        assert np.array_equal(trace["b"], -ROWS)
        assert trace.metadata == {"hidden_size": 3}
    (sharded / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(gg.Error, match=r"'model-00002-of-00002.safetensors' is missing"):
        gg.load(sharded)
    (sharded / "config.json").write_text("// not JSON")
    notes = gg.load(sharded / "model-00001-of-00002.safetensors").about.notes
    assert notes[0] == "Only 1 of the 2 shards are here."
    assert notes[1].startswith("config.json is damaged")


@pytest.mark.parametrize("name", ["../other.safetensors", "/other.safetensors"])
def test_an_index_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(gg.Error, match="outside its folder"):
        loaded(tmp_path, json.dumps({"weight_map": {"a": name}}))


def test_a_folder_of_ggufs(tmp_path):
    with pytest.raises(gg.Error, match="holds no safetensors or GGUF"):
        gg.load(tmp_path)
    write_gguf(tmp_path / "q8.gguf", {"w": ROWS})
    write_gguf(tmp_path / "mmproj-f16.gguf", {"v": ROWS})
    assert "w" in gg.load(tmp_path)
    write_gguf(tmp_path / "q4.gguf", {"w": ROWS})
    with pytest.raises(gg.Error, match=r"holds 2 models: q4.gguf, q8.gguf. Name one"):
        gg.load(tmp_path)


BAD = {
    "is empty": b"",
    "no format that ggnb reads": b"Dear diary,\n",
    "no format that ggnb reads: it starts with b'.x00": bytes(4096),
    "in no format": np.random.default_rng(0).bytes(4096),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "web page": b"<!DOCTYPE html>",
    "pickle": pickle.dumps([1]),
    "before GGUF": b"lmgg" + bytes(9),
    "cut off or damaged: its header": raw_safetensors({"a": ("F32", [1], b"abcd")})[:20],
    "cut off or damaged: the tensor 'a'": raw_safetensors({"a": ("F32", [1], b"abcd")})[:-1],
    "takes 8 bytes, but it has 4": raw_safetensors({"a": ("F32", [2], b"abcd")}),
    "lacks a valid dtype, shape": raw_safetensors({"a": ("F32", [-1], b"abcd")}),
    "JSON does not parse": (10**5 + 5).to_bytes(8, "little") + b'{"a":' + b"[" * 10**5,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    with pytest.raises(gg.Error, match=f"m.gguf.*{cause}"):
        loaded(tmp_path, BAD[cause], "m.gguf")


def test_sources_that_are_no_files(tmp_path):
    write_gguf(tmp_path / "model.gguf", {"w": ROWS})
    os.mkfifo(tmp_path / "pipe")
    cases = {
        tmp_path / "modl.gguf": "No such file.*Did you mean 'model.gguf'",
        tmp_path / "pipe": "a pipe or a device",
        "owner/name": "write hf://owner/name",
        "hf://name": "should look like hf://owner/name",
        None: "takes a path",
    }
    for source, cause in cases.items():
        with pytest.raises(gg.Error, match=cause):
            gg.load(source)
    with pytest.raises(gg.Error, match="has no evaluation 1: it has 1"):
        gg.load(tmp_path / "model.gguf", evaluation=1)


@pytest.fixture
def fetched(sharded, tmp_path, monkeypatch):
    """Stands `sharded` in for a repository, and lists the files that are downloaded from it."""
    for name in ("modeling.py", "pytorch_model.bin", "README.md"):
        (sharded / name).write_text("unwanted")
    (sharded / "q4").mkdir()
    write_gguf(sharded / "q4" / "m.gguf", {"a": ROWS, "b": ROWS}, split_max_tensors=1)
    names = [str(path.relative_to(sharded)) for path in sharded.rglob("*.*")]
    downloads = []

    def download(repo, name, revision=None, tqdm_class=None):
        downloads.append(name)
        (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(sharded / name, tmp_path / "cache" / name)

    monkeypatch.setattr(hub, "list_repo_files", lambda repo, revision: names)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    return downloads


def test_the_hub_gives_only_weights_and_configuration(fetched):
    assert repr(gg.load("hf://owner/name")) == "<Trace owner/name: 2 tensors>"
    assert sorted(fetched) == [
        "config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
    ]


def test_one_shard_on_the_hub_does_not_bring_the_rest(fetched):
    assert len(gg.load("hf://owner/name/model-00002-of-00002.safetensors")) == 1
    assert sorted(fetched) == ["config.json", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize("inner", ["/q4", "@v2/q4/m-00002-of-00002.gguf"])
def test_a_file_or_folder_on_the_hub(fetched, inner):
    assert len(gg.load(f"hf://owner/name{inner}")) == 2
    assert sorted(fetched) == ["q4/m-00001-of-00002.gguf", "q4/m-00002-of-00002.gguf"]
    with pytest.raises(gg.Error, match=r"has no file 'confg.json'. Did you mean 'config.json'"):
        gg.load("hf://owner/name/confg.json")


def test_a_real_model_from_the_hub_and_then_offline(monkeypatch):
    models.hub_folder()
    weights = gg.load(f"hf://{models.SMOLLM2}")
    assert (len(weights), weights[0].type, weights.metadata["hidden_size"]) == (272, "bf16", 576)
    assert vocabulary.tokenize(weights, models.PROMPT) == models.PROMPT_IDS
    assert vocabulary.texts_of(weights.metadata, [models.PARIS]) == [" Paris"]
    assert repr(gg.load(models.hub_folder())) == repr(weights)

    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert gg.load(f"hf://{models.SMOLLM2}").metadata == weights.metadata
    with pytest.raises(gg.Error, match="request to the Hub failed, and the files are not in"):
        gg.load("hf://owner/name")


def test_an_index_as_windows_saves_it_or_with_a_comment(tmp_path):
    save_file({"w": np.ones(2, np.float32)}, tmp_path / "part.safetensors")
    text, index = '{"weight_map": {"w": "part.safetensors"}}', "model.safetensors.index.json"
    for encoding in ("utf-8-sig", "utf-16"):
        assert loaded(tmp_path, text.encode(encoding), index)["w"].numpy().tolist() == [1, 1]
    with pytest.raises(gg.Error, match="its JSON does not parse"):
        loaded(tmp_path, f"// mine\n{text}", index)
