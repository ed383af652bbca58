"""`gg.load`: tell a file's format by its content, and hand it to that format's reader."""

import os
import re
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ggnb._base.mistakes import is_whole
from ggnb._core import Error, Trace, printable, suggestion
from ggnb._core.evaluations import Evaluations
from ggnb._formats import folder, gguf, numpy_files
from ggnb._formats.kinds import HEAD, Kind, kind_of
from ggnb._formats.opening import unreadable

_READERS: dict[Kind, Callable[[Path], Trace]] = {
    Kind.GGUF: gguf.read_gguf,
    Kind.NPY: numpy_files.read_npy,
    **dict.fromkeys((Kind.NPZ, Kind.SNAPSHOT, Kind.ZIP), numpy_files.read_npz),
}
_KNOWN = (
    "GGUF, safetensors, .ggtrace, .npy, .npz, saved logits, config.json, eval-callback logs, "
    "Vulkan's check of results, the scheduler's splits, gguf-dump's and the loader's listings, "
    "and ggml's DOT dumps and graph prints"
)
# What some files that ggnb does not read are, by how they start.
_FOREIGN = {
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
    rb"lmgg|fmgg|tjgg|algg": "a model from before GGUF; record the program that runs it instead",
    rb"\x80[\x02-\x05]": "a pickle, which can run code, so ggnb does not open it",
    rb"(?i)\s*<(!doctype html|html)": "a web page, perhaps from a download that failed",
    rb"BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|\x1f\x8b": "a compressed file; unpack it first",
}
_URL = re.compile(
    r"https?://[^/]*+(?:/(?P<repo>(?:datasets/)?[\w.-]++/[\w.-]++)"
    r"(?:/(?:blob|resolve|tree)/(?P<inner>[^?#]++))?/?(?:[?#]|$))?"
)


def load(
    source: str | os.PathLike[str], *, evaluation: int | None = None, weights: Any = None
) -> Trace:
    """Open a file, a folder or "hf://owner/name". Values are read when they are used.

    Of a recording or a log, it gives `evaluation`, or else the first that is not a warm-up.
    `weights` says where a recording's GGUF is, if that has moved.
    """
    traces = evaluations(source, weights=weights)
    if evaluation is None:
        return first_of(traces)
    if not is_whole(evaluation) or not -len(traces) <= evaluation < len(traces):
        raise Error(
            f"{printable(Path(source).name)} has no evaluation {evaluation!r}: "
            f"it has {len(traces)}, numbered from 0."
        )
    return traces[evaluation]


def first_of(traces: Sequence[Trace]) -> Trace:
    return traces.first() if isinstance(traces, Evaluations) else traces[0]


def evaluations(source: str | os.PathLike[str], *, weights: Any = None) -> Sequence[Trace]:
    """Every Trace of a source. Only recordings and logs have more than one."""
    if not isinstance(source, str | os.PathLike) or "\0" in str(source) or source == "":
        raise Error(f"load takes a path or 'hf://owner/name', but got {repr(source)[:80]}.")
    if isinstance(source, str) and not os.path.exists(source):
        _refuse_what_is_no_path(source)
    path, title = Path(os.path.expanduser(source)), None
    if isinstance(source, str) and source.startswith("hf://"):
        from ggnb._formats.hub import download

        path, title = download(source), source.removeprefix("hf://").rstrip("/")
    try:
        return _read(path, title, weights)
    except FileNotFoundError as error:
        raise Error(f"{unreadable(error.filename or path, error)}{_hint(path)}") from None
    except OSError as error:
        raise unreadable(path, error) from error


def _read(path: Path, title: str | None, weights: Any) -> Sequence[Trace]:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return [folder.read_folder(path)]
    name = printable(path.name)
    if not stat.S_ISREG(mode):
        raise Error(f"{name} is a pipe or a device. Save its content to a file, and load that.")
    kind = kind_of(path)
    if kind is Kind.EMPTY:
        raise Error(f"{name} is empty.")
    if kind in _READERS:
        return [_READERS[kind](path)]
    if kind in (Kind.SAFETENSORS, Kind.SAVED_SAFETENSORS):
        return [folder.read_file(path, title)]
    if kind is Kind.INDEX:
        return [folder.read_index(path, title)]
    if kind is Kind.GGTRACE:
        from ggnb._formats.ggtrace.recording import Recording

        return Recording(path, weights=weights)
    return _read_other(path, name, title, is_raw=kind is Kind.RAW)


def _read_other(path: Path, name: str, title: str | None, *, is_raw: bool) -> Sequence[Trace]:
    from ggnb._formats import saved_logits
    from ggnb._formats.configuration import read_configuration
    from ggnb._formats.dumps import read_dump

    if is_raw or saved_logits.is_part(path):
        return [saved_logits.read(path, is_raw=is_raw)]
    if (traces := read_dump(path)) is not None:
        return traces
    if (configuration := read_configuration(path, title or path.name)) is not None:
        return [configuration]
    with path.open("rb") as file:
        head = file.read(HEAD)
    for start, what in _FOREIGN.items():
        if re.match(start, head):
            raise Error(f"{name} is {what}.")
    raise Error(
        f"{name} is in no format that ggnb reads: it starts with {head[:16]!r}. It reads {_KNOWN}."
    )


def _refuse_what_is_no_path(source: str) -> None:
    if "\n" in source.strip() or source == "-":
        raise Error("ggnb reads a text from a file. Save it in one, and give that file's path.")
    if url := _URL.match(source):
        advice = "Download the file, and give its path."
        if url["repo"]:
            inner = f"@{url['inner']}" if url["inner"] else ""
            advice += f" If it is on the Hub, write hf://{url['repo']}{inner}."
        raise Error(printable(f"{source} is a web address. {advice}"))


def _hint(missing: Path) -> str:
    try:
        return suggestion(missing.name, os.listdir(missing.parent))
    except OSError:
        is_repo = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(missing))
        return f" For a model on the Hub, write hf://{missing}." if is_repo else ""
