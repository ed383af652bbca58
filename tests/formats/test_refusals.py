"""Files that open although something is wrong with them. ggml's loader says which those are."""

import io
import random
import struct
import zipfile

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
from formats.building import (
    entry,
    key,
    loaded,
    raw_gguf,
    raw_safetensors,
    saved,
    text,
    version_1,
    write_gguf,
)

import ggnb as gg
from ggnb._cli import main
from support import models, oracle

EIGHT = np.arange(8, dtype=np.float32)
NESTED = struct.pack("<IQIQ", 9, 1, 0, 1) + b"1"


def beside_good(*entries, keys=(), size=8, **options):
    """The tensor "good" comes first, and `size` times its bytes are the data."""
    return raw_gguf(keys, [entry("good", [8]), *entries], EIGHT.tobytes() * size, **options)


def aligned(kind, code, value):
    return beside_good(keys=[key("general.alignment", kind, struct.pack(f"<{code}", *value))])


def big_endian():
    head = b"GGUF" + struct.pack(">IQQ", 3, 1, 1) + struct.pack(">Q1sIIQH", 1, b"k", 9, 2, 1, 7)
    head += struct.pack(">Q4sIQIQ", 4, b"good", 1, 8, 0, 0)
    return head + bytes(-len(head) % 32) + EIGHT.astype(">f4").tobytes()


# The file, what its one finding is at, and words of that finding.
REFUSED = {
    "64 bytes": (beside_good(entry("n" * 64, [8], offset=32)), "n" * 64, "64 bytes long"),
    "64 bytes in 32 letters": (beside_good(entry("é" * 32, [8], offset=32)), "é" * 32, "64 bytes"),
    "repeated name": (beside_good(entry("good", [8], offset=32)), "good#1", "Two tensors"),
    "overlap": (beside_good(entry("w", [8])), "w", "overlaps good"),
    "gap": (
        beside_good(entry("w", [8], offset=64), entry("x", [8], offset=96)),
        "w",
        "64, where ggml expects 32. That leaves a gap",
    ),
    "first gap": (
        raw_gguf([], [entry("good", [8], offset=32)], EIGHT.tobytes() * 2),
        "good",
        "gap",
    ),
    "order": (
        beside_good(entry("w", [8], offset=64), entry("x", [8], offset=32)),
        "w",
        "another order",
    ),
    "unaligned": (
        beside_good(entry("v", [1], offset=32), entry("w", [1], offset=36)),
        "w",
        "no multiple of 32",
    ),
    "five axes": (beside_good(entry("w", [2, 2, 1, 2, 1], offset=32)), "w", "5 axes"),
    "cut": (beside_good(entry("w", [64], offset=32)), "w", "cut off"),
    "part of a block": (beside_good(entry("w", [33], 8, 32)), "w", "rows cannot be 33 long"),
    "no axes, but blocks": (beside_good(entry("w", [], 8, 32)), "w", "rows cannot be 1 long"),
    "negative": (beside_good(entry("w", [2**64 - 1], offset=32)), "w", "negative"),
    "elements overflow": (beside_good(entry("w", [2**32, 2**32], offset=32)), "w", "overflows"),
    "overflow before a 0": (beside_good(entry("w", [2**40, 2**40, 0], 0, 32)), "w", "overflows"),
    "removed type": (beside_good(entry("w", [32], 31, 32)), "w", "q4_0_4_4 (31)"),
    "unknown type": (beside_good(entry("w", [32], 99, 32), entry("x", [8], 0, 96)), "w", "99"),
    "nested array": (beside_good(keys=[key("k", 9, NESTED)]), "k", "nested array"),
    "empty nested array": (
        beside_good(keys=[key("k", 9, struct.pack("<IQ", 9, 0))]),
        "k",
        "nested",
    ),
    "empty key": (beside_good(keys=[key("", 0, b"1")]), '""', "no name"),
    "repeated key": (beside_good(keys=[key("k", 0, b"1")] * 2), "k", "twice"),
    "alignment as u64": (aligned(10, "Q", [32]), "general.alignment", "stored as u64"),
    "alignment as i32": (aligned(5, "i", [32]), "general.alignment", "stored as i32"),
    "alignment as f32": (aligned(6, "f", [32]), "general.alignment", "stored as f32"),
    "alignment as text": (aligned(8, "Q2s", [2, b"ab"]), "general.alignment", "as string"),
    "alignment as array": (aligned(9, "IQI", [4, 1, 32]), "general.alignment", "as array"),
    "alignment of 0": (aligned(4, "I", [0]), "general.alignment", "not a power of 2"),
    "alignment of 48": (aligned(4, "I", [48]), "general.alignment", "not a power of 2"),
    "version 0": (beside_good(version=0), "m.gguf", "version 0"),
    "version 1": (version_1(), "m.gguf", "version 1"),
    "version 4": (beside_good(version=4), "m.gguf", "version 4"),
    "big-endian": (big_endian(), "m.gguf", "big-endian"),
}
TAKEN = {
    "63 bytes": beside_good(entry("n" * 63, [8], offset=32)),
    "no name": beside_good(entry("", [8], offset=32)),
    "no axes": beside_good(entry("w", [], offset=32), entry("x", [1], offset=64)),
    "four axes": beside_good(entry("w", [2, 2, 2, 2], offset=32)),
    "empty": beside_good(entry("w", [0, 3], offset=32), entry("x", [1], offset=32)),
    "empty and vast": beside_good(entry("w", [0, 2**60], offset=32)),
    "empty array": beside_good(keys=[key("k", 9, struct.pack("<IQ", 8, 0))]),
    "long key": beside_good(keys=[key("k" * 500, 8, text(""))]),
    "bool of 2": beside_good(keys=[key("k", 7, b"\2")]),
    "alignment of 1": aligned(4, "I", [1]),
    "alignment of 64": aligned(4, "I", [64]),
    "version 2": beside_good(version=2),
    "no tensors": raw_gguf([key("k", 0, b"1")]).rstrip(b"\0"),
}
RELEASES = ["1.0", "b9222", "b6191"]


def flaws(path):
    return [finding for finding in gg.check(path).findings if finding.kind == "bad file"]


def ggml_loads(path, release="1.0", no_alloc=False):
    try:
        return oracle.ggml(release).ask("loads", bytes(path), no_alloc)
    except oracle.Aborted:
        return False


@pytest.mark.parametrize("case", REFUSED)
def test_the_rest_opens_and_the_reason_is_a_finding(tmp_path, case):
    content, at, words = REFUSED[case]
    trace = loaded(tmp_path, content, "m.gguf")
    assert np.array_equal(trace["good"], EIGHT)
    assert "gg.check has the details" in repr(trace)
    for report in (gg.check(trace), gg.diagnose(tmp_path / "m.gguf")):
        (finding,) = report.findings
        assert (finding.kind, finding.node) == ("bad file", at)
        assert words in finding.message


@pytest.mark.parametrize("release", RELEASES)
def test_the_findings_are_what_ggml_refuses(tmp_path, release):
    path, disputed = tmp_path / "m.gguf", set()
    for case, content in ({k: v[0] for k, v in REFUSED.items()} | TAKEN).items():
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        assert bool(flaws(path)) == (case in REFUSED), case
        if ggml_loads(path, release) != (case in TAKEN):
            disputed.add(case)
    # The older ones read an array of one u32 as that number.
    assert disputed == (set() if release == "1.0" else {"alignment as array"})


def test_each_type_number_is_judged_as_ggml_does(tmp_path):
    for number in range(oracle.ggml().constants["TYPE_COUNT"] + 2):
        loaded(tmp_path, raw_gguf(entries=[entry("w", [256], number)], data=bytes(2048)))
        assert bool(flaws(tmp_path / "file")) != ggml_loads(tmp_path / "file"), number


def test_a_header_with_any_byte_changed_is_judged_as_ggml_does(tmp_path, exhaustive):
    keys = [key("general.alignment", 4, struct.pack("<I", 32)), key("k", 9, NESTED[12:])]
    sound = beside_good(entry("goad", [32, 2], 8, 32), entry("w", [3], 1, 128), keys=keys)
    path, chance, outcomes = tmp_path / "m.gguf", random.Random(0), set()
    for _ in range(20_000 if exhaustive else 400):
        content = bytearray(sound)
        content[chance.randrange(len(sound) - 256)] = chance.choice([0, 1, 2, 4, 5, 9, 32, 111])
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        try:
            outcome = "finding" if flaws(path) else "sound"
        except gg.Error:
            outcome = "unreadable"
        # Only the header, since ggml would first allocate whatever that asks for.
        loads = ggml_loads(path, no_alloc=True)
        is_cut = outcome == "finding" and "cut off" in str(flaws(path)[0])
        assert loads == (outcome == "sound") or is_cut, bytes(content)
        outcomes.add(outcome)
    assert len(outcomes) == 3


def test_what_ggml_itself_writes_has_no_flaw():
    assert not any(gg.load(path).store.flaws for path in models.tiny_models().values())


def test_missing_padding_at_the_end_is_only_a_note(tmp_path):
    report = gg.check(loaded(tmp_path, raw_gguf(entries=[entry("w", [1])], data=bytes(4))))
    assert report.ok
    assert "lacks the padding" in report.notes[0]
    assert [ggml_loads(tmp_path / "file", no_alloc=n) for n in (True, False)] == [True, False]


def test_other_dialects_give_their_keys(tmp_path):
    assert loaded(tmp_path, version_1()).metadata == {"k": ["v"]}
    assert loaded(tmp_path, big_endian()).metadata == {"k": [7]}
    rows = np.arange(64, dtype=np.float16).reshape(2, 32)
    tensors = {"h": rows, "q": (rows.astype(np.float32), gguf.GGMLQuantizationType.Q8_0)}
    trace = gg.load(write_gguf(tmp_path / "big", tensors, endianess=gguf.GGUFEndian.BIG))
    assert np.array_equal(trace["h"], rows)
    assert not trace["q"].complete


def test_five_axes_keep_their_values(tmp_path):
    five = np.arange(48, dtype=np.float32).reshape(2, 3, 2, 2, 2)
    trace = gg.load(write_gguf(tmp_path / "m.gguf", {"five": five, "w": EIGHT}))
    assert np.array_equal(trace["five"], five.reshape(6, 2, 2, 2))
    assert [finding.node for finding in gg.check(trace).findings] == ["five"]


def test_a_cut_download_is_one_finding_and_no_match_for_the_whole(tmp_path, capsys):
    tensors = {f"blk.{n}.w.weight": np.outer(EIGHT + n, EIGHT**n) for n in range(6)}
    whole, cut = write_gguf(tmp_path / "whole.gguf", tensors), tmp_path / "cut.gguf"
    cut.write_bytes(whole.read_bytes()[:-600])
    (finding,) = gg.check(cut).findings
    assert (finding.node, finding.count) == ("blk.3.w.weight", 3)
    assert gg.compare(cut, whole).verdict == gg.compare(whole, cut).verdict == "incomplete"
    assert main(["check", str(cut)]) == 1
    assert "The file is cut off" in capsys.readouterr().out


GOOD = {"good": ("F32", [8], EIGHT.tobytes())}
PAIR = raw_safetensors(GOOD | {"w": ("F32", [2], bytes(8))})
SAFETENSORS = {
    "cut off": PAIR[:-1],
    "takes 8 bytes, but it has 4": raw_safetensors(GOOD | {"w": ("F32", [2], b"abcd")}),
    "lacks a valid dtype": raw_safetensors(GOOD | {"w": ("F32", [-1], b"abcd")}),
    "overlaps": PAIR.replace(b"[32, 40]", b"[28, 36]")[:-4],
    "before it ends at 32": PAIR.replace(b"[32, 40]", b"[36, 44]") + bytes(4),
}


@pytest.mark.parametrize("words", SAFETENSORS)
def test_one_bad_entry_of_safetensors(tmp_path, words):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(SAFETENSORS[words])
    trace = loaded(tmp_path, SAFETENSORS[words])
    assert np.array_equal(trace["good"], EIGHT)
    (finding,) = gg.check(trace).findings
    assert (finding.kind, finding.node) == ("bad file", "w")
    assert words in finding.message


def zipped(**members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name.replace("_", "."), content)
    return stream.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_with_an_entry_that_is_no_array(tmp_path, save):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    trace = loaded(tmp_path, saved(save, config={"trap": Trap()}, good=EIGHT, nothing=None))
    assert [value.name for value in trace] == ["good"]
    assert "Left out, because it holds pickled objects" in repr(trace)
    report = gg.check(trace)
    assert (report.ok, [entry.node for entry in report.unchecked]) == (True, ["config", "nothing"])
    assert not (tmp_path / "sprung").exists()


def test_an_npz_with_other_files_and_a_damaged_entry(tmp_path):
    good = saved(np.save, EIGHT)
    trace = loaded(tmp_path, zipped(notes_txt=b"hello", good_npy=good))
    assert "Left out, because it is no .npy file: notes.txt." in repr(trace)
    for bad in (good[:-1], good[:20], b""):
        trace = loaded(tmp_path, zipped(w_npy=bad, good_npy=good))
        assert np.array_equal(trace["good"], EIGHT)
        assert [(f.kind, f.node) for f in gg.check(trace).findings] == [("bad file", "w")]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_that_is_cut_off_gives_its_whole_arrays(tmp_path, save):
    noise = np.random.default_rng(0).normal(size=1000)
    trace = loaded(tmp_path, saved(save, good=EIGHT, w=noise)[:-2000])
    assert ([value.name for value in trace], trace[0].numpy().tolist()) == (["good"], [*EIGHT])
    assert [finding.kind for finding in gg.check(trace).findings] == ["bad file"]
    assert gg.compare(trace, {"good": EIGHT}).verdict == "incomplete"


def test_a_compressed_entry_with_a_wrong_checksum(tmp_path):
    noise = np.random.default_rng(0).normal(size=4000)
    content = bytearray(saved(np.savez_compressed, good=EIGHT, w=noise))
    content[-2000] ^= 1
    assert [finding.node for finding in gg.check(loaded(tmp_path, content)).findings] == ["w"]


def test_bf16_in_numpys_formats(tmp_path):
    array = np.arange(-3, 3).reshape(2, 3).astype(ml_dtypes.bfloat16)
    for content, name in [
        (saved(np.save, array), "a.npy"),
        (saved(np.save, np.asfortranarray(array)), "a.npy"),
        (saved(np.savez_compressed, a=array), "a.npz"),
    ]:
        trace = loaded(tmp_path, content, name)
        assert (trace["a"].type, trace["a"].numpy().tolist()) == ("bf16", array.tolist())
        assert "Read as bf16, because the header says only '<V2'" in repr(trace)
    record = np.zeros(3, [("a", "u1"), ("b", "u1")])
    assert not loaded(tmp_path, saved(np.save, record))[0].complete
