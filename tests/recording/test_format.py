"""The file itself: version 1 for ever, quick opening, limits, and damage of every kind."""

import contextlib
import copy
import json
import random
import zlib
from pathlib import Path

import numpy as np
import pytest

import ggnb as gg
from ggnb import _native
from ggnb._core.value import missing
from ggnb._formats.ggtrace import records, reruns
from ggnb._formats.ggtrace.reader import Reader
from support import needs, programs, rounding
from support.rewriting import parsed, rewritten

DATA = Path(__file__).parents[1] / "data"
RECORDED, SAVED = DATA / "recorded-v1.ggtrace", DATA / "saved-v1.ggtrace"
FUSED = DATA / "fused-v1.ggtrace"


def with_graph(path, out, edit):
    def change(kind, payload):
        if kind != b"GRPH":
            return payload
        graph = json.loads(payload.decode(errors="replace"))
        edit(graph, {entry["name"]: entry for entry in graph["tensors"]})
        return json.dumps(graph).encode()

    out.write_bytes(rewritten(path.read_bytes(), change))
    return gg.Recording(out)


def test_the_recorded_version_1_file_opens_whole():
    recording = gg.Recording(RECORDED)
    assert (recording.command, recording.returncode) == (("./program", "mixed", "scheduler"), 0)
    w = (np.arange(16).reshape(4, 4) / 8 - 1).astype(np.float32)
    for number, trace in enumerate(recording):
        x = number + np.arange(8).reshape(2, 4) / 4
        assert all(value.complete and value.stats.nan == 0 for value in trace)
        assert (trace["product"].numpy() == x @ w.T).all()
        assert (trace["put"][2 * number : 2 * number + 2] == (x @ w.T)[::-1]).all()
        assert trace["soft"].params == {"scale": 1.0, "max_bias": 0.0}
        assert trace.metadata["ggnb.ggml_version"] == "1.0.0"
        rounding.assert_replays(trace["out"], "reference")
    assert number == 1


def test_the_saved_version_1_file_opens_whole():
    (trace,) = gg.Recording(SAVED)
    assert dict(trace.metadata) == {"shape": (2, 32), "limit": np.inf, "raw": b"\0"}
    assert trace["q"].type == "q8_0"
    assert trace["rope"].params["freq_base"] == 500
    assert trace["w"].grad.numpy().tolist() == [2, 4, 6, 8]
    for value in trace:
        rounding.assert_replays(value, "reference")


def test_the_recorder_and_the_writer_follow_the_documented_framing(record, out):
    recording = record("announced", 2)
    recorded = {kind for kind, *_ in parsed(out.read_bytes())}
    assert recorded == {b"INFO", b"GRPH", b"EVAL", b"DATA", b"VALU", b"SEEN", b"DONE", b"NOTE"}
    gg.save(recording, out, embed_weights=True)
    assert {kind for kind, *_ in parsed(out.read_bytes())} == recorded | {b"META"}


def test_a_newer_version_says_so(out):
    out.write_bytes(records.file_start(2) + RECORDED.read_bytes()[16:])
    with pytest.raises(gg.Error, match="written by a newer ggnb: its format is version 2"):
        gg.load(out)


def test_unknown_records_and_keys_are_passed_over(out):
    def edit(graph, named):
        graph["future"] = named["out"]["future"] = [1]
        named["out"]["flags"] = ["future"]

    recording = with_graph(RECORDED, out, edit)
    with out.open("ab") as file:
        records.Appender(file, recording.about.reader.last).append(b"NEW!", b"anything")
    assert recording.refresh()
    assert (len(recording), recording.returncode, recording.about.notes()) == (2, 0, [])


def test_unknown_ops_parameters_and_types_are_opaque(out):
    def edit(graph, named):
        named["product"]["op"] = "FUTURE"
        named["soft"]["op_params"] = named["soft"]["op_params"].ljust(120, "0") + "01"
        graph["types"]["e5m10"], named["half"]["type"] = [1, 2], "e5m10"

    trace = with_graph(RECORDED, out, edit)[0]
    assert "does not know the op FUTURE" in trace["product"].tensor.opaque
    assert "op_params[15]" in trace["soft"].tensor.opaque
    assert (trace["half"].type, trace["half"].ne) == ("e5m10", (4, 2, 1, 1))
    assert (trace["product"].numpy() == gg.load(RECORDED)["product"].numpy()).all()


def test_a_view_past_its_buffer_spoils_only_itself(out):
    trace = with_graph(RECORDED, out, lambda _, named: named["early"].update(offset=2**20))[0]
    with pytest.raises(gg.Error, match="needs 1048640 bytes, but its buffer has 1048576"):
        trace["early"].numpy()
    assert trace["out"].complete


@pytest.mark.parametrize(
    ("path", "edit", "message"),
    [
        (RECORDED, lambda g, n: n["x"].update(ne=[2**41, 1, 1, 1]), "limit of 2\\^40"),
        (RECORDED, lambda g, n: n["cache"].update(ne=[4, 2**30, 1, 1]), "leaves out more than"),
        (RECORDED, lambda g, n: n["product"].update(src=[8, 8]), "used before it is made"),
        (RECORDED, lambda g, n: g.update(tensors=[0] * (2**20 + 1)), "limit of 1048576 tensors"),
        (SAVED, lambda g, n: n["q"].update(ne=[32, 2**34, 1, 1], nb=[34, 0, 0, 0]), "repeats"),
        (SAVED, lambda g, n: n["q"].update(alias=g["tensors"].index(n["q"])), "malformed"),
    ],
)
def test_limits(out, path, edit, message):
    recording = with_graph(path, out, edit)
    with pytest.raises(gg.Error, match=message):
        [value.stats for value in recording[0]]


def test_opening_reads_little_however_long_the_file(record, out, monkeypatch):
    record("loop", 3000)
    sizes, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *call: sizes.append(call[2]) or read(*call))
    recording = gg.Recording(out)
    assert len(recording) == 3000
    assert sum(sizes) < 8000
    assert [recording[number]["x"][0] for number in (0, 1, 2047, 2921)] == [0, 1, 2047, 2921]
    assert sum(sizes) < 80_000 < out.stat().st_size / 50


def test_evaluations_are_chosen_as_in_a_list():
    recording = gg.Recording(RECORDED)
    assert recording[-1] is recording[1] is next(reversed(recording))
    assert recording[::-1] == [recording[1], recording[0]]
    with pytest.raises(gg.Error, match="holds evaluations 0 to 1, not 2"):
        recording[2]
    with pytest.raises(gg.Error, match=r"recording.first\(\)\['out'\]"):
        recording["out"]


def test_a_damaged_record_costs_only_itself(record, out):
    record("loop", 9)
    content = bytearray(out.read_bytes())
    starts = [offset for kind, _, offset, *_ in parsed(bytes(content)) if kind == b"EVAL"]
    content[starts[4] + 20] ^= 1
    value = next(
        r[4] for r in parsed(out.read_bytes()) if r[:2] + r[3:4] == (b"VALU", 0, starts[7])
    )
    content[np.frombuffer(value, records.PIECE, offset=8)["record"][0] + 64] ^= 1
    out.write_bytes(content)
    recording = gg.Recording(out)
    assert [recording[number]["step-7"][0] for number in (0, 3, 5, 7)] == [4, 7, 9, 11]
    with pytest.raises(gg.Error, match="the start of evaluation 4 is unreadable"):
        recording[4]
    with pytest.raises(gg.Error, match=r"step-0 .* fails its checksum"):
        recording[7]["step-0"].numpy()


def test_an_undisturbed_run_of_version_1_opens_whole():
    (finding,) = gg.audit(FUSED).findings
    assert (finding.kind, finding.node, finding.evaluation) == ("fused kernel", "norm", 0)
    assert "overwrite 16 elements of their source square" in finding.message


def undisturbed(trace):
    rerun = trace.store.rerun()
    return {
        (trace.evaluation, role, group, trace[tensor].index, start): part.tobytes()
        for role, group, tensor, excerpt in (reruns.entries_of(rerun) if rerun else ())
        for start, part in excerpt()
    }


def readable(path):
    """The bytes of each value that can be read. Anything but a gg.Error fails the test."""
    found = {}
    with contextlib.suppress(gg.Error):
        recording = gg.Recording(path)
        repr(recording).encode()
        for number in range(len(recording)):
            with contextlib.suppress(gg.Error):
                trace = recording[number]
                for value in trace:
                    with contextlib.suppress(gg.Error):
                        trace.store.seconds(value.tensor), str(missing(value)), value.stats
                        if value.tensor.layout.size <= 2**20:
                            found[number, value.index] = zlib.crc32(value.numpy().tobytes())
                with contextlib.suppress(gg.Error):
                    repr(trace.metadata)
                with contextlib.suppress(gg.Error):
                    found |= undisturbed(trace)
                if max(tensor.layout.size + tensor.capacity for tensor in trace.graph) <= 2**22:
                    if trace.store.rerun() or trace.store.place(trace.graph[0]):
                        gg.audit(trace)
                    if trace.store.stray_writes() or trace.store.illegal_views():
                        gg.check(trace)
                    gg.run(trace.graph, threads=1)
    return found


@pytest.mark.parametrize("path", [RECORDED, SAVED, FUSED])
def test_damaged_bytes_never_give_a_wrong_value(path, out, exhaustive):
    content, truth, dice = path.read_bytes(), readable(path), random.Random(0)
    for _ in range(2500 if exhaustive else 100):
        damaged, at = bytearray(content), dice.randrange(len(content))
        size = dice.choice([1, 8, 100])
        match dice.randrange(5):
            case 0:
                del damaged[at:]
            case 1:
                damaged[at] ^= 1 << dice.randrange(8)
            case 2:
                damaged[at : at + size] = dice.randbytes(size)
            case 3:
                damaged[at : at + size] = bytes(size)
            case 4:
                del damaged[at : at + size]
        out.unlink(missing_ok=True)
        out.write_bytes(damaged)
        assert readable(out).items() <= truth.items()


ODD_NUMBERS = [0, 1, 2, 3, 4, 7, 16, 32, 2**16, 2**31, 2**40, 2**63 - 1, 2**64 - 1]
ODD_VALUES = [*ODD_NUMBERS, -1, 0.5, None, True, "", "\ud800", "VIEW", "CPY", "NONE", "i32", [], {}]


def lie_in_json(content, dice):
    """Replace, remove or add one value, at any depth."""
    places, rest = [], [content]
    while rest:
        holder = rest.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            rest += [holder[key]] * isinstance(holder[key], dict | list)
    if places:
        (holder, key), (other, its) = dice.choice(places), dice.choice(places)
        match dice.randrange(4):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, dict):
                links = ["view_src", "copy_of", "alias", "over", "offset", "stored", "reads"]
                holder[dice.choice(links)] = dice.randrange(20)
            case 2:
                holder[key] = copy.deepcopy(other[its])
            case _:
                holder[key] = dice.choice(ODD_VALUES)
    return content


@pytest.mark.slow
@pytest.mark.parametrize("path", [RECORDED, SAVED, FUSED, "reused", "split"])
def test_lies_under_good_checksums_give_a_result_or_an_error(path, out, exhaustive):
    if isinstance(path, str):  # with call stacks, lines, addresses and faults of memory
        source = needs.ROOT / "tests" / "kernels" / "memory.c"
        program = programs.compiled(source, out.with_name("memory"), "-g", release="b9222")
        path = gg.record([program, path], out=out).path
    content, dice = path.read_bytes(), random.Random(0)
    chances = {b"GRPH": 0.8, b"FUSE": 0.3, b"CHNG": 0.4, b"CVAL": 0.1, b"NOTE": 0.1}

    def change(kind, payload):
        if dice.random() > chances.get(kind, 0.03) or len(payload) < 4:
            return payload
        if kind in (b"GRPH", b"INFO", b"NOTE", b"DONE", b"META", b"FUSE", b"CHNG"):
            return json.dumps(
                lie_in_json(json.loads(payload.decode(errors="replace")), dice)
            ).encode()
        at = dice.randrange(0, len(payload), 8)
        lie = dice.choice(ODD_NUMBERS).to_bytes(8, "little")
        return payload[:at] + (lie + payload[at + 8 :]) * (dice.random() < 0.9)

    opened = 0
    for _ in range(cases := 2500 if exhaustive else 200):
        out.unlink(missing_ok=True)
        out.write_bytes(rewritten(content, change))
        opened += bool(readable(out))
    assert cases / 10 < opened < cases


def test_the_native_checksum_is_zlibs_at_every_length_and_alignment():
    data = np.random.default_rng(0).bytes(70_000)
    for size in (*range(600), *range(2040, 2700), 65_536, 69_999):
        part = data[size % 2 :][:size]
        assert _native.crc32(part) == zlib.crc32(part)
