"""Each field of each kind of record lies in turn, and everything that reads a recording is tried.

Nothing may come of it but a result or a gg.Error, and no text of the file's may become C++.
"""

import contextlib
import json
import re
import warnings

import numpy as np
import pytest
from formats.building import layered_trace

import ggnb as gg
from ggnb import ops
from ggnb._core import Provenance
from ggnb._formats.ggtrace import records
from support import needs, programs, small_runs
from support.rewriting import parsed, rewritten

CODE = 'MARK"\n;MARK();*/MARK\\\nMARK??/\n\x1b\ud800\\'
GONE = object()
LIES = [CODE, -1, 2**64, [], 2**31, None, {}, 0, [CODE], 0.5, 7, [[]], {"a": 1}, GONE, True, ""]
WORDS = [0, 1, 2, 5, 2**16, 2**32 - 1, 0x7FF80000, 0xFFF00000]  # the last two: NaN and -Inf
STARTS = dict.fromkeys((b"INFO", b"GRPH", b"CORN", b"FUSE", b"CHNG", b"DONE", b"META", b"NOTE"), 0)
STARTS[b"EVAL"] = records.EVAL.size  # where its JSON starts
# What no seed has by itself. These are added to each, with values that change nothing.
RARE = {
    b"NOTE": {"stopped": None, "caught": None, "released": 0, "spared": [0]},
    b"EVAL": {"interruption": None},
    b"FUSE": {"parted": None, "unsteady": [], "nanoseconds": 1},
    b"META": {f"ggnb.{name}": None for name in Provenance._fields},
}
RARE_OF_TENSORS = ("copy_of", "split", "left_out", "overhang", "opaque", "missing", "reads")


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Each file's bytes. The cheapest that has a finding comes first, since it gets most lies."""
    folder = tmp_path_factory.mktemp("seeds")
    source = needs.ROOT / "tests" / "kernels" / "memory.c"
    program = programs.compiled(source, folder / "memory", "-g", release="b9222")
    runs = [gg.record([program, s], out=folder / f"{s}.ggtrace") for s in ("reused", "beyond")]
    runs.append(gg.Recording(needs.DATA / "fused-v1.ggtrace"))
    (folder / "log").write_text(gg.to_log(layered_trace(1), names="cur-0", edge=1))
    paths = [run.path for run in runs]
    runs += map(gg.load, (folder / "log", needs.sample("vulkan-average.log")))
    linear = needs.module("torch").nn.Linear(8, 8, bias=False)
    linear.weight.data.fill_(1)
    runs.append(gg.from_torch(linear, np.ones((2, 8))))
    for number, run in enumerate(runs):
        gg.save(run, folder / f"{number}.ggtrace", embed_weights=True)
        paths.append(folder / f"{number}.ggtrace")
    paths += [needs.DATA / "recorded-v1.ggtrace", needs.DATA / "saved-v1.ggtrace"]
    paths.append(small_runs.recorded(folder, "-p", "a b").path)  # with requests and a GGUF
    return [path.read_bytes() for path in paths]


def content_of(kind, payload):
    content = json.loads(payload[STARTS[kind] :].decode(errors="replace"))
    return RARE.get(kind, {}) | content


def places(holder, path=()):
    """Every value's holder and key, under a name that is the same for all items of a long list."""
    is_list = isinstance(holder, list)
    for key in range(len(holder)) if is_list else list(holder):
        is_like_the_rest = path[-1:] in [("types",), ("devices",), ("env",), ("params",)]
        is_like_the_rest |= is_list and len({type(item) for item in holder}) == 1
        here = (*path, "*" if is_like_the_rest else key)
        yield here, holder, key
        if isinstance(holder[key], dict | list):
            yield from places(holder[key], here)


def fields_of(kind, payload):
    """The names of a payload's fields. In a binary one, they are its first words of 32 bits."""
    if kind not in STARTS:
        return [] if kind == b"DATA" else [(at,) for at in range(0, min(len(payload), 88), 4)]
    found = [name for name, *_ in places(content_of(kind, payload))]
    return found + [("tensors", "*", key) for key in RARE_OF_TENSORS if kind == b"GRPH"]


def lying(kind, field, lie, turn):
    """A change for `rewritten`. Of a field's many places in a record, `turn` chooses one."""

    def change(its_kind, payload):
        if its_kind != kind:
            return payload
        if kind not in STARTS:
            (at,), word = field, WORDS[turn % len(WORDS)].to_bytes(4, "little")
            return payload[:at] + word + payload[at + 4 :] if at < len(payload) else payload
        content = content_of(kind, payload)
        found = [(holder, key) for name, holder, key in places(content) if name == field]
        if not found and kind == b"GRPH" and field[-1] in RARE_OF_TENSORS:
            found = [(entry, field[-1]) for entry in content["tensors"]]
        for holder, key in found if lie is CODE else found[turn % max(len(found), 1) :][:1]:
            holder[key] = lie
            if lie is GONE:
                del holder[key]
        return payload[: STARTS[kind]] + json.dumps(content).encode()

    return change


def code_in(program):
    return re.sub(r'//[^\n]*|"(?:[^"\\\n]|\\.)*"', "", program.replace("\\\n", ""))


def use(path):
    """Gives the number of C++ programs that were written."""

    def attempt(function, *arguments, **options):
        with contextlib.suppress(gg.Error):
            result = function(*arguments, **options)
            assert "\x1b" not in repr(result).encode().decode()
            return result

    if not (recording := attempt(gg.Recording, path)):
        return 0
    attempt(lambda: ("x" in recording, recording.command, recording.sequences()))
    if path.stat().st_size > 10**6:  # the llama, which is here for its contexts
        attempt(gg.check, recording)
        return 0
    reports = [attempt(tool, recording) for tool in (gg.check, gg.audit, gg.profile)]
    attempt(lambda: json.dumps([report.to_dict() for report in reports if report is not None]))
    if (trace := attempt(recording.first)) is None:
        return 0
    attempt(lambda: [str(tensor.origin) for tensor in trace.graph])
    attempt(gg.compare, recording, recording)
    if "weight" in trace:
        ones = [ops.tensor(np.ones((8, 8)), name="weight"), ops.tensor(np.ones((2, 8)))]
        attempt(gg.compare, gg.run(ops.mul_mat(*ones)), trace)
    attempt(gg.to_log, trace, names=trace[0].name if len(trace) else None, style="ggnb")
    attempt(gg.to_dot, trace)
    for suffix in (".json", ".saved.ggtrace"):
        attempt(gg.save, recording, path.with_suffix(suffix))
    written, source = 0, path.with_suffix(".cpp")
    for subject in [trace, *(reports[1].findings[:1] if reports[1] is not None else ())]:
        source.unlink(missing_ok=True)
        attempt(gg.save, subject, source)
        if source.exists():
            assert "MARK" not in code_in(source.read_text())
            written += 1
    return written


def cases(seeds):
    """Each field, with the first seed that has it; and again for ggnb's form of a graph."""
    found = {}
    for seed in seeds:
        is_saved = any(kind == b"META" for kind, *_ in parsed(seed))
        for kind, *_, payload in parsed(seed):
            for field in fields_of(kind, payload):
                found.setdefault((kind, field, is_saved and kind == b"GRPH"), seed)
    return [(kind, field, seed) for (kind, field, _), seed in found.items()]


def test_the_seeds_have_every_documented_record_and_key(seeds):
    page = (needs.ROOT / "docs" / "ggtrace.md").read_text()
    tables = re.findall(r"^\| (?:Kind|Key).*\n((?:\|.*\n)+)", page, re.MULTILINE)
    cells = re.findall(r"^\|([^|]*)", "".join(tables), re.MULTILINE)
    covered = {word for kind, field, _ in cases(seeds) for word in (kind.decode(), *field)}
    assert set(re.findall(r"`(\w+)`", "".join(cells))) - covered == {"DATA"}
    assert {"request", "after", "bases", "program", "lines", "code", "nanoseconds"} <= covered


def test_a_lie_in_any_field_gives_a_result_or_an_error(seeds, out, exhaustive):
    failures, programs_written, every = [], 0, cases(seeds)
    for number, (kind, field, seed) in enumerate(every):
        turns = range(len(LIES) if kind in STARTS else len(WORDS))
        if not exhaustive:
            turns = [number // 3 % len(turns)] * (number % 3 == 0) + [0] * (kind == b"META")
        for turn in turns:
            out.unlink(missing_ok=True)
            out.write_bytes(rewritten(seed, lying(kind, field, LIES[turn], turn)))
            try:
                with warnings.catch_warnings(action="error"):
                    programs_written += use(out)
            except Exception as error:
                failures.append(f"{kind.decode()} {field} = {LIES[turn]!r}: {error!r}"[:300])
    print(f"{len(every)} fields, {programs_written} programs")
    assert not failures, "\n".join(failures)
    assert programs_written > 20
