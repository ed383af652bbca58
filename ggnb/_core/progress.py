"""Progress bars for long jobs."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

T = TypeVar("T")

DELAY = 1.0  # seconds before a bar appears

_thread = threading.local()  # `bar` is that of its outermost loop


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a bar if that takes long and someone is there to see it.

    A loop within another one counts at the end of that one's bar.
    """
    if total is None and isinstance(items, Sized):
        total = len(items)
    if (outer := getattr(_thread, "bar", None)) is not None:
        of = "" if total is None else f"/{total}"
        for count, item in enumerate(items):
            outer.set_postfix_str(f"{label} {count}{of}", refresh=False)
            outer.update(0)
            yield item
        return
    if (bar := _bar(desc=label, total=total, miniters=0, smoothing=0)) is None:
        yield from items
        return
    _thread.bar = bar
    try:
        for item in items:
            yield item
            bar.update()
    finally:
        _thread.bar = None
        bar.close()


def _bar(**options: Any) -> Any:
    if bar := notebook_bar():
        return bar(**options)
    if sys.stderr is None or not sys.stderr.isatty():
        return None
    from tqdm import tqdm

    return tqdm(delay=DELAY, leave=False, **options)


def notebook_bar() -> Any:
    """The tqdm class to use in a notebook's kernel; None elsewhere."""
    if not hasattr(ipython_shell(), "kernel"):
        return None
    from ggnb._core.notebook_bar import NotebookBar

    return NotebookBar


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
