import os
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from formats.building import entry, key, loaded, raw_gguf, text, write_gguf

import ggnb as gg
from ggnb._formats import vocabulary
from ggnb._formats.gguf import read_keys
from ggnb._formats.metadata import Deferred
from support import models, needs

ROWS = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
Q8_0 = gguf.GGMLQuantizationType.Q8_0
ONE = raw_gguf(entries=[entry("w", [2])], data=struct.pack("<2f", 1, 2))


def array_of(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def test_keys_and_tensors_are_those_written(tmp_path):
    tokens = [f"té{number}" for number in range(1000)]

    def fill(writer):
        writer.add_custom_alignment(128)
        writer.add_token_list(tokens)
        writer.add_token_scores([0.5] * 1000)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("flag", True)
        writer.add_int64("big", -(2**40))

    tensors = {"f": ROWS, "h": ROWS.astype(np.float16), "q": (ROWS, Q8_0)}
    trace = gg.load(write_gguf(tmp_path / "model.anything", tensors, fill))
    assert isinstance(trace.metadata._entries["tokenizer.ggml.tokens"], Deferred)
    assert "tokenizer.ggml.tokens: [1000 items]" in repr(trace.metadata)
    assert dict(trace.metadata) == {
        "general.architecture": "llama",
        "general.alignment": 128,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.5] * 1000,
        "nested": [[1, 2], [3]],
        "flag": True,
        "big": -(2**40),
    }
    assert [(value.name, value.type) for value in trace] == [
        ("f", "f32"),
        ("h", "f16"),
        ("q", "q8_0"),
    ]
    assert all(value.tensor.flags == {"weight"} for value in trace)
    assert np.array_equal(trace["f"], ROWS)
    assert np.array_equal(trace["q"], gguf.dequantize(gguf.quantize(ROWS, Q8_0), Q8_0))


def test_agrees_with_the_gguf_package_on_other_architectures(exhaustive):
    paths = list(models.tiny_models().values())
    for path in paths if exhaustive else paths[::20]:
        reader, trace = gguf.GGUFReader(path), gg.load(path)
        keys = {k: field.contents() for k, field in reader.fields.items() if k[:5] != "GGUF."}
        assert dict(trace.metadata) == keys
        for ours, theirs in zip(trace, reader.tensors, strict=True):
            assert (ours.name, ours.type.upper()) == (theirs.name, theirs.tensor_type.name)
            assert ours.tensor.data.offset == theirs.data_offset
            assert ours.tensor.data().tobytes() == theirs.data.tobytes()


def test_version_2(tmp_path):
    assert loaded(tmp_path, ONE[:4] + b"\2" + ONE[5:])["w"].numpy().tolist() == [1, 2]


def test_a_header_alone_gives_its_keys():
    header = raw_gguf([key("a", 8, text("b"))], [entry("w", [1000])])
    assert read_keys(np.frombuffer(header, np.uint8), "m.gguf") == {"a": "b"}


def test_an_unknown_type_spoils_only_its_tensor(tmp_path):
    entries = [entry("new", [256, 2], type=99), entry("old", [1], offset=32)]
    trace = loaded(tmp_path, raw_gguf(entries=entries, data=bytes(32) + struct.pack("<f", 7)))
    assert trace["old"].numpy() == 7
    assert trace["new"].ne == (256, 2, 1, 1)
    assert "cannot decode the element type 'type_99'" in str(trace["new"])
    assert "type_99" in repr(trace)


def test_any_shard_opens_the_whole_model(tmp_path):
    tensors = {f"w{number}": ROWS + number for number in range(5)}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    shards = sorted(tmp_path.iterdir())
    for source in (*shards, tmp_path):
        trace = gg.load(source)
        assert trace.metadata["general.architecture"] == "llama"
        assert all(np.array_equal(trace[name], array) for name, array in tensors.items())
    shards[1].rename(tmp_path / "other.gguf")
    with pytest.raises(gg.Error, match=r"'m-00002-of-00003.gguf' is missing"):
        gg.load(shards[0])
    with pytest.raises(gg.Error, match=r"must end like -00002-of-00003.gguf"):
        gg.load(tmp_path / "other.gguf")


def test_shards_made_by_llama_cpp(tmp_path):
    whole = next(iter(models.tiny_models("llama*").values()))
    split = [needs.llama_program("llama-gguf-split"), "--split-max-tensors", "9"]
    subprocess.run([*split, whole, tmp_path / "m"], check=True, capture_output=True)
    assert len(list(tmp_path.iterdir())) > 1
    for ours, theirs in zip(gg.load(tmp_path), gg.load(whole), strict=True):
        assert ours.name == theirs.name
        assert np.array_equal(ours, theirs)


BAD = {
    "claims 1099511627776 tensors, past the limit": raw_gguf(counts=(2**40, 0)),
    "claims 1099511627776 keys, past the limit": raw_gguf(counts=(0, 2**40)),
    "'a' claims 4611686018427387904 array items": raw_gguf([key("a", 9, array_of(8, 2**62))]),
    "cut off or damaged: the key 'a'": raw_gguf([key("a", 9, array_of(8, 2, b"\xff" * 16))]),
    "bytes of text, past the limit": raw_gguf([key("a", 8, b"\xff" * 8)]),
    "9 levels of arrays": raw_gguf([key("a", 9, array_of(9, 1) * 5000)]),
    "nested arrays": raw_gguf([key("a", 9, array_of(9, 2**20))]),
    "type 77, which GGUF does not define": raw_gguf([key("a", 77, b"")]),
    "split.count is not a whole number": raw_gguf([key("split.count", 8, text("2"))]),
    "claims 33 axes": raw_gguf(entries=[entry("w", [1] * 33)]),
    "version 7. is cut off": raw_gguf(version=7, counts=(0, 9)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    with pytest.raises(gg.Error, match=f"bad.gguf.*{cause}"):
        loaded(tmp_path, BAD[cause], "bad.gguf")


def test_every_cut_is_an_error_or_a_finding(tmp_path):
    path = write_gguf(tmp_path / "m", {"w": ROWS[0, :8]}, lambda w: w.add_token_list(["a", "bc"]))
    content = path.read_bytes()
    for size in range(4, len(content)):
        with pytest.raises(gg.Error, match="cut off"):
            gg.check(loaded(tmp_path, content[:size])).raise_if_failed()


def test_a_file_that_shrinks_while_open_is_an_error(tmp_path):
    big = np.ones((64, 1024), np.float32)
    trace = gg.load(path := write_gguf(tmp_path / "m.gguf", {"w": big}))
    taken = trace["w"].numpy()
    os.truncate(path, 10)
    assert taken.sum() == big.size
    for use in (str, lambda value: value.stats, lambda value: value[-1], np.asarray):
        with pytest.raises(gg.Error, match=r"m\.gguf has changed since it was opened"):
            use(trace["w"])


def test_a_file_that_is_replaced_or_deleted_stays_readable(tmp_path):
    trace = loaded(tmp_path, ONE)
    write_gguf(tmp_path / "new", {"w": ROWS}).replace(tmp_path / "file")
    assert trace["w"].numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("model", "tokens", "texts"),
    [
        ("gpt2", ["ĠParis", "Ċ", "Ã©", "Ã", "<|a b|>"], [" Paris", "\n", "é", "\\xc3", "<|a b|>"]),
        ("llama", ["▁Paris", "<0x0A>", "é", "<s>", "x"], [" Paris", "\n", "é", "<s>", "x"]),
    ],
)
def test_token_texts(model, tokens, texts):
    metadata = {"tokenizer.ggml.model": model, "tokenizer.ggml.tokens": tokens}
    assert vocabulary.texts_of(metadata, [*range(6), -1]) == [*texts, "<5>", "<-1>"]


def test_a_built_llama_knows_its_tokens():
    weights = gg.load(models.smollm2_gguf("Q8_0"))
    trace = gg.run(gg.models.llama(weights, models.PROMPT_IDS), until="embd")
    assert vocabulary.token_texts(trace) == ["The", " capital", " of", " France", " is"]
    assert vocabulary.token_texts(weights) is None


STREAM = """
import resource, sys
import ggnb as gg
trace = gg.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))  # counts all but read-only mappings
print(sum(value.stats.zero for value in trace), len(str(trace[0])) > 0)
"""


@pytest.mark.slow
def test_statistics_of_8_gb_need_under_1_gb_beyond_the_mapping(tmp_path):
    sizes = {0: 4 * 32, 1: 2 * 32, 8: 34, 2: 18}  # of 32 values in f32, f16, q8_0 and q4_0
    entries, end, count = [], 0, 0
    for type, size in sizes.items():
        rows = -(-(2**31) // (size * 1024))
        entries.append(entry(f"w{type}", [32768, rows], type, end))
        end, count = end + rows * size * 1024, count + rows * 32768
    path = tmp_path / "big.gguf"
    path.write_bytes(raw_gguf(entries=entries))
    os.truncate(path, path.stat().st_size + end)  # sparse: it takes no disk
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", STREAM, path]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    path.unlink()
    assert end >= 2**33
    assert done.stdout.split() == [str(count), "True"], done.stderr
