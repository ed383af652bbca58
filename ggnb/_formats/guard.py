"""The guard under every writer: neither a wrong path nor a failure loses a file."""

import contextlib
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ggnb._base.errors import Error, printable
from ggnb._formats.kinds import Kind, kind_of

PathLike = str | os.PathLike[str]


class Draft(NamedTuple):
    """A hidden file beside `target`, to be renamed to it. If it is not, it is removed."""

    path: Path
    file: BinaryIO
    target: Path


def check_output(path: PathLike, kind: Kind, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse a path that is one of `inputs`, holds another kind of file, or is being recorded."""
    with _writing(path):
        target = _resolved(path)
        if any(is_same_file(target, source) for source in inputs):
            raise _refusal(path, "is an input of this command")
        if target.is_file() and (found := kind_of(target)) not in (kind, Kind.EMPTY):
            raise _refusal(path, f"is {found.words}, not {kind.words}")
        if _lock_of(target).exists():
            with _locked(path):
                pass  # a killed recording left it, and now it is gone


def is_same_file(a: PathLike, b: PathLike) -> bool:
    """By any spelling or link, and also if the file is yet to be written."""
    with contextlib.suppress(OSError):
        return _resolved(a).samefile(_resolved(b))
    return _resolved(a) == _resolved(b)


@contextlib.contextmanager
def replacing(path: PathLike, kind: Kind) -> Iterator[BinaryIO]:
    """A new binary file of `kind`, which takes the place of `path` if the block succeeds.

    Whoever has the old file open or mapped goes on seeing the old file.
    """
    check_output(path, kind)
    with _writing(path):
        if _is_special(path):  # a device or pipe must not be replaced
            with open(os.path.expanduser(path), "wb") as stream:
                yield stream
            return
        with _draft(_resolved(path)) as draft:
            yield draft.file
            draft.file.close()
            check_output(path, kind)  # the writing may have taken long
            draft.path.replace(draft.target)


@contextlib.contextmanager
def recording(path: PathLike, inputs: Iterable[PathLike]) -> Iterator[Draft]:
    """Keep every other writer from `path`, while the recorder fills a draft and renames it."""
    check_output(path, Kind.GGTRACE, inputs)
    with _writing(path):
        if _is_special(path):
            raise _refusal(path, "is not a regular file")
        with _locked(path), _draft(_resolved(path)) as draft:
            draft.path.chmod(draft.path.stat().st_mode | 0o600)  # the recorder opens it by name
            yield draft


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[Draft]:
    path = target.with_name(f".{target.name[:40]}.{os.urandom(4).hex()}.part")
    try:
        with path.open("x+b") as file:
            if target.exists():
                shutil.copymode(target, path)
            yield Draft(path, file, target)
    finally:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: PathLike) -> Iterator[None]:
    """The lock is on a file of its own: on NFS, one on the recording would block the recorder."""
    lock = _lock_of(_resolved(path))
    with lock.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not os.fstat(file.fileno()).st_nlink  # its holder has only just removed it
        except OSError as error:  # where a file system has no locks, do without
            taken = isinstance(error, BlockingIOError)
        if taken:
            raise _refusal(path, "is in use by a recording")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _lock_of(target: Path) -> Path:
    return target.parent / f".{target.name[:40]}.{zlib.crc32(os.fsencode(target.name)):x}.lock"


def _is_special(path: PathLike) -> bool:
    given = Path(os.path.expanduser(path))
    return given.exists() and not given.is_file()


def _resolved(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _refusal(path: PathLike, cause: str) -> Error:
    return Error(f"{printable(str(path))} {cause}, so it is left as it is. Choose another path.")


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    if "\0" in str(path):
        raise Error(f"Cannot write {printable(str(path))}: a path holds no null byte.")
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot write {printable(str(path))}: {error.strerror or error}.") from error
