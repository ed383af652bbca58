"""Progress bars for long jobs."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_DELAY = 1.0  # seconds before a bar appears


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, with a bar if that takes long and someone is there to see it."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        yield from _in_notebook(items, label, total)
    elif sys.stderr is not None and sys.stderr.isatty():
        from tqdm import tqdm

        yield from tqdm(items, desc=label, total=total, delay=_DELAY, leave=False)
    else:
        yield from items


def _in_notebook(items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    """The bar is a widget with no text form, erased at the end.

    Anything else would stay in the cell's output on slow runs only, and so fail under nbval.
    """
    from IPython.display import display
    from tqdm.notebook import tqdm

    bar = tqdm(items, desc=label, total=total, leave=False, display=False)
    view = {"model_id": bar.container.model_id, "version_major": 2, "version_minor": 0}
    due, shown = time.monotonic() + _DELAY, None
    try:
        for item in bar:
            if shown is None and time.monotonic() > due:
                bundle = {"application/vnd.jupyter.widget-view+json": view}
                shown = display(bundle, raw=True, display_id=True)
            yield item
    finally:
        if shown is not None:
            shown.update({}, raw=True)
        bar.container.close()
