"""Finds the shared libraries of a build of ggml."""

import os
import re
from pathlib import Path
from typing import Any

from ggnb._core import Error, printable

# Where llama.cpp's and ggml's builds, and an installation, put them.
_FOLDERS = ("", "bin", "lib", "lib64", "src", "ggml/src", "build/bin", "build/src")
_BACKEND = re.compile(rb"libggml-[\w-]+\.so[.\d]*")


def find_libraries(library: Any, cwd: Any = None) -> dict[str, Any]:
    """What the child loads. `library` is a folder with ggml, one above that, or a file in it."""
    if not isinstance(library, str | os.PathLike) or not str(library) or "\0" in str(library):
        raise Error(f"library is the folder of a build of ggml, but got {library!r}.")
    given = Path(cwd or "", os.path.expanduser(library)).absolute()
    if not os.path.exists(given):
        raise Error(f"The library {printable(str(library))} does not exist.")
    top = given.parent if given.is_file() else given
    # An installation has its programs in bin, and its libraries beside that.
    folders = [top / name for name in _FOLDERS] + [top.parent / "lib"] * (top.name == "bin")
    base = next(filter(None, (_named(folder, "libggml-base") for folder in folders)), None)
    if base is None:
        is_static = any(any(folder.glob("libggml*.a")) for folder in folders)
        found = "only static libraries of ggml" if is_static else "no libggml-base.so"
        raise Error(
            f"{printable(str(library))} has {found}. Name the bin or lib folder of a build that "
            "was made with `cmake -B build -DBUILD_SHARED_LIBS=ON`."
        )
    folder, registry = base.parent, _named(base.parent, "libggml")
    cpu = _named(folder, "libggml-cpu")
    modules = [folder, folder.parent / "bin", *folder.glob("ggml*/")]
    return {
        "base": str(base),
        "cpu": cpu and str(cpu),
        "registry": [*map(str, _linked(registry)), str(registry)] if registry else [],
        "folders": [str(f) for f in dict.fromkeys(modules) if any(f.glob("libggml-*.so"))],
    }


def _named(folder: Path, stem: str) -> Path | None:
    paths = (path for path in folder.glob(f"{stem}.so*") if path.is_file())
    return min(paths, key=lambda path: len(path.name), default=None)


def _linked(registry: Path) -> list[Path]:
    """Its backends. Left to the loader, a copied build would take those of the original."""
    names = dict.fromkeys(map(os.fsdecode, _BACKEND.findall(registry.read_bytes())))
    return [registry.parent / name for name in names if (registry.parent / name).is_file()]
