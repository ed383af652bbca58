"""Whether a wrong result comes of a race or of a fixed fault. Only another run can tell."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING

from ggnb._core import Error, Graph, Provenance, Strided, Trace
from ggnb._core.rerun import Outcome
from ggnb._diagnose.audit.judge import fit
from ggnb._diagnose.audit.miss import Miss
from ggnb._diagnose.isolate import on_gpu
from ggnb._diagnose.pieces import attended, pieces
from ggnb._formats.ggtrace.recording import Recording
from ggnb.ops import _traits as traits
from ggnb.ops._in_place import overwritten_slot

if TYPE_CHECKING:
    from ggnb._capture.ggml import Build

_RUNS = 32
_FEWEST = 2
_WORK = 2**30  # multiplications in all the runs together: seconds, for a build without vectors


class Again(Enum):
    """What came of running the node again from the same inputs."""

    UNKNOWN = auto()
    WRONG = auto()  # each time, and in the same way
    RIGHT = auto()  # each time
    THREADS = auto()  # it is wrong in the same way each time, but right with one thread
    RACE = auto()  # it varies, but is right with one thread
    VARIES = auto()  # also with one thread, or that is not known
    RUN_VARIES = auto()  # the node was not run alone, but the whole evaluation varies


def run_again(miss: Miss) -> Again:
    found = Again.UNKNOWN
    with contextlib.suppress(Error):
        found = _alone(miss)
    if found not in (Again.UNKNOWN, Again.RIGHT):
        return found
    with contextlib.suppress(Error):
        rerun = miss.trace.store.rerun()
        # A GPU's atomic sums round differently in each run.
        if rerun and not on_gpu(miss.tensor):
            if miss.tensor in rerun.unsteady:
                return Again.VARIES
            if rerun.outcome in (Outcome.RACE, Outcome.UNREPEATABLE):
                return Again.RUN_VARIES
    return found


def _alone(miss: Miss) -> Again:
    if (build := _build(miss.trace, miss.tensor.backend)) is None:
        return Again.UNKNOWN
    with build:
        if on_gpu(miss.tensor):
            return _judged(miss, build)
        # One thread comes first: what is wrong with it is no race, whatever more threads add.
        threads, build.threads = max(build.threads, 2), 1
        if (alone := _judged(miss, build)) is not Again.RIGHT:
            return alone
        build.threads = threads
        several = _judged(miss, build)
    return {Again.VARIES: Again.RACE, Again.WRONG: Again.THREADS}.get(several, several)


def _judged(miss: Miss, build: "Build") -> Again:
    verdicts: dict[bytes, bool] = {}
    for result in _results(miss, build):
        if (bits := result.elements().tobytes()) not in verdicts:
            parts = list(pieces(attended(miss.node), result))
            fits = (fit(parts, way, miss.backend, whole=False) for way in miss.arithmetics)
            verdicts[bits] = any(attempt.ok for attempt in fits)
        # A GPU's atomic sums make even a fixed fault's bits vary.
        varies = len(set(verdicts.values()) if on_gpu(miss.tensor) else verdicts) > 1
        if varies and not all(verdicts.values()):
            return Again.VARIES
    return Again.RIGHT if all(verdicts.values()) else Again.WRONG


def _results(miss: Miss, build: "Build") -> Iterator[Strided]:
    node = miss.node.graph()[-1]
    for ours, theirs in zip((node, *node.src), (miss.tensor, *miss.tensor.src), strict=False):
        if ours and theirs:
            ours.named(theirs.name)
    if node.src and (first := node.src[0]) and overwritten_slot(miss.tensor) == 0:
        node = dataclasses.replace(node, layout=first.layout, over=first)
    longest = max((n for x in miss.node.operands if x for n in x.layout.ne[:2]), default=1)
    is_sum = node.op in traits.PRODUCT | traits.FLASH_ATTENTION | traits.RECURRENCE
    runs = min(max(_WORK // (node.layout.size * (longest if is_sum else 1)), _FEWEST), _RUNS)
    for buffers in build.runs(Graph(node), [node], runs):
        yield Strided(buffers[0], node.layout)


def _build(trace: Trace, device: str | None) -> "Build | None":
    """The ggml that computed a trace, if this process started it. A file may name any library."""
    known = Provenance.of(trace.metadata)
    if known.library is None:
        return None
    from ggnb._capture.ggml import Build
    from ggnb._capture.ggml.store import Replayed
    from ggnb._capture.live import LiveFile

    recording, env, cwd = trace.about.recording, dict[str, str](), None
    if isinstance(recording, Recording) and isinstance(recording.about, LiveFile):
        env, cwd = dict(recording.about.env), recording.about.cwd
    elif not isinstance(trace.store, Replayed):
        return None
    env |= {"LD_PRELOAD": known.preload or "", **(known.ggml_env or {})}
    return Build(os.path.join(cwd or "", known.library), device, env, cwd, threads=known.threads)
