"""A run's times in Chrome's Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ggnb._core import Error, Trace, trimmed
from ggnb._diagnose.profile import Profile
from ggnb._diagnose.profile.timing import Timed, timed
from ggnb._diagnose.subject import Subject, subject_of
from ggnb._formats.guard import replacing
from ggnb._formats.kinds import TIMELINE_START, Kind

Event = dict[str, Any]

_NANO, _MICRO = (
    10**9,
    10**3,
)  # nanoseconds are summed, so that each slice ends where the next starts


def write_timeline(obj: Any, path: Path) -> None:
    """Each run is a process, and each backend a thread. The recorder's own pauses are left out."""
    subjects = obj.subjects if isinstance(obj, Profile) else [subject_of("save", obj)]
    with replacing(path, Kind.TIMELINE) as file:
        separator = TIMELINE_START
        for number, subject in enumerate(subjects, 1):
            for event in _events(subject):
                file.write(separator + json.dumps(event | {"pid": number}).encode())
                separator = b",\n"
        file.write(b"\n]}\n")


def _events(subject: Subject) -> Iterator[Event]:
    threads, now = {"evaluations": 1}, 0
    for trace in subject:
        start = now
        for item in timed(trace):
            if item.seconds is not None:
                track = "copies" if item.route else item.keys["backend"]
                length = round(item.seconds * _NANO)
                thread = threads.setdefault(track, len(threads) + 1)
                yield _slice(thread, now, length) | _described(trace, item)
                now += length
        yield _slice(1, start, now - start) | {"name": f"evaluation {trace.evaluation or 0}"}
        subject.forget_before(trace.evaluation or 0)
    if len(threads) == 1:
        raise Error(f"save: no node of {subject.title} has a time, so there is no timeline.")
    yield from _names(subject.title, threads.items())


def _slice(thread: int, start: int, length: int) -> Event:
    return {"ph": "X", "tid": thread, "ts": start / _MICRO, "dur": length / _MICRO}


def _described(trace: Trace, item: Timed) -> Event:
    tensor, index = item.tensor, trace.graph.index
    sources = [f"{x.type} {trimmed(x.ne)}" for x in tensor.src if x]
    arguments = {"index": index.of[tensor], "layer": item.keys["layer"], "sources": sources}
    arguments |= {"built": str(tensor.origin or ""), **item.work._asdict()}
    return {"name": index.name(tensor), "cat": item.keys["op"], "args": arguments}


def _names(title: str, threads: Iterable[tuple[str, int]]) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    for name, thread in threads:
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": name}}
