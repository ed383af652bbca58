"""Opens a file to read, or says why it cannot be."""

import os
import stat
import weakref

from ggnb._base.errors import Error, printable


def unreadable(path: str | os.PathLike[str], error: OSError) -> Error:
    return Error(f"Cannot read {printable(str(path))}: {error.strerror or error}.")


def open_regular(path: str | os.PathLike[str], owner: object) -> int:
    """A descriptor that is closed once `owner` is gone."""
    name = printable(os.path.basename(path))
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError:
        raise Error(f"{name} cannot be the name of a file.") from None
    weakref.finalize(owner, os.close, descriptor)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        raise Error(f"{name} is not a regular file, so it cannot be mapped.")
    return descriptor
