"""Writing a file so that a failure loses nothing."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ggnb._core.errors import Error, printable


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new binary file that takes the place of `path` if the block succeeds.

    Whoever has the old file open or mapped goes on seeing the old file.
    """
    try:
        given = Path(path).expanduser()
        if given.exists() and not given.is_file():  # a device or pipe must not be replaced
            with given.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(given))
        draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
        try:
            with draft.open("x+b") as file:
                yield file
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write {printable(str(path))}: {error.strerror or error}.") from error
