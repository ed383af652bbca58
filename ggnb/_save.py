"""`gg.save`: the path's suffix chooses the writer."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ggnb._core import Error, Finding, Report, Value
from ggnb._core.coerce import trace_of
from ggnb._formats.arrays import write_arrays
from ggnb._formats.ggtrace.recording import Recording
from ggnb._formats.ggtrace.writer import write_trace
from ggnb._formats.guard import replacing
from ggnb._formats.kinds import Kind, kind_to_save
from ggnb._render.dot import picture


def save(obj: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Write `obj` in the format that `path` ends in.

    An older file is replaced only on success, and only if it is of the same kind.

    .ggtrace: a Graph, Trace or Recording, whole; `embed_weights=True` copies a recording's
        weights in. A Finding gives a small reproduction, and a notebook beside it.
    .npy, .npz, .safetensors: a Value, a list or dict of Values, or a Trace's values.
    .dot, .svg, .png: the graph, with the options of `gg.to_dot`.
    .html: an offline page.
    .json: the times of a run, or of what `gg.profile` gives, as a timeline that Perfetto opens.
    .cpp: a small Trace, as from `gg.reduce`, as a program that needs only ggml and tests for the
        trace's fault. A Finding or a Value gives its own node.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(
            f"save takes the object and then a path, but the path is {type(path).__name__}."
        )
    path = Path(os.path.expanduser(path))
    write = _WRITERS[kind_to_save(path)]
    known = list(inspect.signature(write).parameters)[2:]
    if unknown := sorted(options.keys() - set(known)):
        have = ", ".join(known) or "none"
        raise Error(f"save: {path.suffix} has no option {unknown[0]!r}; it has {have}.")
    write(obj, path, **options)


def _trace(obj: Any, path: Path, embed_weights: bool = False) -> None:
    if isinstance(obj, Finding):
        from ggnb._diagnose.reproduce import save_finding

        save_finding(obj, path)
    elif isinstance(obj, Value):
        raise Error("save: a .ggtrace holds a whole Trace. Pass value.trace, or save as .npy.")
    else:
        whole = obj if isinstance(obj, Recording) else trace_of(obj, "save")
        write_trace(whole, path, embed_weights=embed_weights)


def _picture(
    obj: Any, path: Path, layers: Any = None, fold: bool | None = None, direction: str = "TB"
) -> None:
    chosen = {} if fold is None else {"fold": fold}
    content = picture(obj, path.suffix.lower(), layers=layers, direction=direction, **chosen)
    with replacing(path, kind_to_save(path)) as file:
        file.write(content)


def _page(obj: Any, path: Path) -> None:
    from ggnb._widgets.page import write_page

    write_page(obj, path)


def _program(obj: Any, path: Path) -> None:
    from ggnb._diagnose.reduce.cpp import write_program

    write_program(obj, path)


def _timeline(obj: Any, path: Path) -> None:
    from ggnb._diagnose.profile import Profile
    from ggnb._diagnose.profile.timeline import write_timeline

    if isinstance(obj, Report) and not isinstance(obj, Profile):
        raise Error("save: a .json is a timeline. For a report, json.dump its .to_dict().")
    write_timeline(obj, path)


_WRITERS: dict[Kind, Callable[..., None]] = {
    Kind.GGTRACE: _trace,
    **dict.fromkeys((Kind.NPY, Kind.NPZ, Kind.SAVED_SAFETENSORS), write_arrays),
    **dict.fromkeys((Kind.DOT, Kind.SVG, Kind.PNG), _picture),
    Kind.PAGE: _page,
    Kind.TIMELINE: _timeline,
    Kind.PROGRAM: _program,
}
