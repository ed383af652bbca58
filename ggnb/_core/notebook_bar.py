"""A progress bar that leaves nothing in a cell's output."""

import time
from typing import Any

from IPython.display import display
from tqdm.notebook import tqdm

from ggnb._core.progress import DELAY


class NotebookBar(tqdm):  # type: ignore[misc]
    """A widget with no text form, erased at the end.

    tqdm's own has one. It would be in the output of slow runs only, and so fail under nbval.
    """

    _shown: Any = None

    def __init__(self, *args: Any, **options: Any) -> None:
        self._due = time.monotonic() + DELAY
        super().__init__(*args, **options | {"leave": False, "display": False})

    def update(self, n: float = 1) -> Any:
        if self._shown is None and not self.disable and time.monotonic() > self._due:
            view = {"model_id": self.container.model_id, "version_major": 2, "version_minor": 0}
            bundle = {"application/vnd.jupyter.widget-view+json": view}
            self._shown = display(bundle, raw=True, display_id=True)
        return super().update(n)

    def close(self) -> None:
        super().close()
        if self._shown is not None:
            self._shown.update({}, raw=True)
        self._shown, self._due = None, float("inf")
