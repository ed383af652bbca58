"""Progress bars for long jobs."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

DELAY = 1.0  # seconds before a bar appears


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a bar if that takes long and someone is there to see it."""
    if bar := notebook_bar():
        yield from bar(items, desc=label, total=total)
    elif sys.stderr is not None and sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(items, desc=label, total=total, delay=DELAY, leave=False)
    else:
        yield from items


def notebook_bar() -> Any:
    """The tqdm class to use in a notebook's kernel; None elsewhere."""
    if not hasattr(ipython_shell(), "kernel"):
        return None
    from ggnb._core.notebook_bar import NotebookBar

    return NotebookBar


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
