"""Progress bars for long jobs."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a bar if that takes over a second and someone is there to see it.

    In a notebook the bar is a widget. One drawn on stderr would be kept as the cell's output,
    which would then differ from run to run.
    """
    from tqdm.auto import tqdm

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    hidden = False if hasattr(shell, "kernel") else None  # None: hidden unless on a terminal
    yield from tqdm(items, desc=label, total=total, delay=1, leave=False, disable=hidden)
