"""Finds what the build installs beside the Python sources."""

import sys
from pathlib import Path

from ggnb._base.errors import Error


def built(name: str, missing: str) -> Path:
    """The path of `name` inside the package; `missing` tells the user how to get it.

    In a checkout or an editable install the package spans two folders, sources and build
    products, and `importlib.resources` would look only in the first.
    """
    for folder in sys.modules["ggnb"].__path__:
        if (path := Path(folder, name)).exists():
            return path
    raise Error(f"This installation of ggnb has no {name}. {missing}")


def asset(name: str) -> str:
    """The JavaScript or CSS that js/ builds."""
    path = built(f"_static/{name}", "Reinstall it with Node 20 on PATH, which builds the widgets.")
    return path.read_text(encoding="utf-8")
